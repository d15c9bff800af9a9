"""Recordings with transcripts, in the layouts that people keep them in."""
