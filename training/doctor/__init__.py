"""The checks of `scripts/doctor.py` that need no particular model."""
