"""Recordings with aligned phones, for ERNIE-SAT."""
