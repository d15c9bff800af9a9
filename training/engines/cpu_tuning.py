"""Two settings that make large models faster on a CPU. Neither changes more than the rounding."""

import ctypes
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_NARROW = 32  # columns
_LEAST_PRODUCTS = 2**26  # below this, planning for a new shape takes longer than it saves


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, which then has to clear each page again in every step."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@cache
def use_onednn_on_amd() -> torch.library.Library | None:
    """torch multiplies fp32 matrices with MKL, which does not use AVX-512 on AMD's processors. oneDNN does."""
    info = Path("/proc/cpuinfo")
    is_amd = info.is_file() and "AuthenticAMD" in info.read_text()
    if not (
        is_amd
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library  # the kernels last as long as this object, which the cache keeps


def _pays(left: torch.Tensor, right: torch.Tensor) -> bool:
    is_plain = (
        left.ndim == right.ndim == 2 and left.dtype == right.dtype == torch.float32 and left.shape[1] == len(right)
    )
    is_dense = is_plain and all(factor.is_contiguous() or factor.T.is_contiguous() for factor in (left, right))
    return is_dense and left.numel() * right.shape[1] >= _LEAST_PRODUCTS


def _onednn(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, bias, "none", [], "")


def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if not _pays(left, right):
        if left.ndim == right.ndim == 2 and right.shape[1] <= _NARROW < len(left) and not left.is_contiguous():
            # The gradient of an adapter's second factor. MKL is several times faster at its transpose.
            return torch.mm(right.T, left.T, out=left.new_empty(0)).T.contiguous()
        return torch.mm(left, right, out=left.new_empty(0))
    # In a weight's gradient the left factor lies transposed, and has to be copied. Swapped, less may have to be.
    if not left.is_contiguous() and right.numel() + len(left) * right.shape[1] < left.numel():
        return _onednn(right.T, left.T).T.contiguous()
    return _onednn(left, right)


def _addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: float) -> torch.Tensor:
    if not factors and _pays(left, right) and bias.shape == right.shape[1:] and bias.dtype == left.dtype:
        return _onednn(left, right, bias.contiguous())
    return torch.addmm(bias, left, right, out=left.new_empty(0), **factors)
