"""Keeps the libraries from downloading kernels and running them, unless the user sets USE_HUB_KERNELS=YES.

transformers honours that variable for the layers of a model. It does not for an attention implementation (flash
attention's fallback, or a repository that a model's config.json names), for RWKV or for some quantized formats.
bitsandbytes ignores it too, and fetches a kernel when it is imported on a processor with AVX512-BF16.
"""

import logging
import os
import sys
from typing import Any, NoReturn

from transformers.integrations import hub_kernels

from trainyard.errors import UserError


def forbid_unasked_kernels() -> None:
    if os.environ.get("USE_HUB_KERNELS", "NO").upper() in ("1", "ON", "YES", "TRUE"):
        return
    vars(hub_kernels)["get_kernel_hub"] = _refuse
    # bitsandbytes would warn, in every run that imports peft, that it did not get its kernel.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if "kernels" in sys.modules:  # transformers has imported it if it is installed
        vars(sys.modules["kernels"])["get_kernel"] = _refuse


def _refuse(repository: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise UserError(f"this would download the kernel {repository} and run it. To allow that, set USE_HUB_KERNELS=YES")
