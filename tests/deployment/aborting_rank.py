"""Importing this makes rank 1 abort as its interpreter ends."""

import atexit
import os

if os.environ.get("RANK") == "1":
    atexit.register(os.abort)
