"""This package became `training/frozen_weights.py`."""
