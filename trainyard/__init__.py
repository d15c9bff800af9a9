"""The installed command, and the few small pieces that every other package shares."""

import trainyard.released

__version__ = "0.1.0"
