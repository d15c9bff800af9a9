"""The card's memory, as the CPU sees it."""

import torch

CPU = torch.device("cpu")
HALF = (torch.bfloat16, torch.float16)


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    if storage.nbytes() == 0:
        raise RuntimeError(f"a kernel reads a tensor of {list(tensor.shape)} whose memory has been freed")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def on_card(tensor, device):
    layout = torch.empty_like(tensor, device="meta")
    result = torch.empty_strided(layout.shape, layout.stride(), dtype=tensor.dtype, device=device)
    on_host(result).copy_(tensor)
    return result


def tensors_in(value):
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value
