"""Recordings and their pitch, for the vocoder."""
