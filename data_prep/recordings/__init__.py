"""Cuts long recordings into clips with transcripts."""
