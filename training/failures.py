"""Turns an exception into the message that a user can act on."""

import errno
import re

import torch

from training.folder import Ending
from training.watchdog import stall_message
from trainyard.errors import ExplainedError, death_message

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_GONE = re.compile(r"connection (closed|reset|was likely closed)|broken pipe|remote process exited", re.IGNORECASE)


def explain(error: Exception, rank: int, timeout: float) -> Ending | None:
    """None for an error that only its traceback can explain."""
    text = str(error)
    first_line = text.partition("\n")[0]
    if isinstance(error, ExplainedError):
        return Ending("failed", text, error.exit_status)
    if (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)) or "No space left on" in text:
        message = f"the disk is full ({first_line}). Free some space and run the same command to go on"
    elif isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        message = (
            f"rank {rank} is out of memory. Run the same command with a lower --max_tokens_per_device, with "
            "--gradient_checkpointing true, or with --deepspeed zero2, zero3 or zero3_offload: none of them changes "
            f"the result. Nor does a higher --gradient_accumulation_steps under a global batch size. ({first_line})"
        )
    elif not (isinstance(error, torch.distributed.DistError) or _FROM_A_COLLECTIVE.search(text)):
        return None
    elif _PEER_GONE.search(text):
        message = f"{death_message('another rank')} (rank {rank}: {first_line})"
    elif _TIMED_OUT.search(text):
        message = stall_message(timeout)
    else:
        return None
    return Ending("failed", message, 1)
