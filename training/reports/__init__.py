"""What a run measures, checks and tells."""
