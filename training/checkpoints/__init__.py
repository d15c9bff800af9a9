"""Saving, resuming, choosing the best step, and uploading."""
