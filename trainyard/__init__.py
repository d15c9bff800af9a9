"""The installed command, and the standard-library pieces that every other package shares."""

__version__ = "0.1.0"
