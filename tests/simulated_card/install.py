"""Puts the card into a process that has started with its environment."""

import torch
import torch._dynamo
import torch.distributed as dist

from tests.simulated_card.compiler import replace_compiler
from tests.simulated_card.graphs import Graph
from tests.simulated_card.kernels import replace_kernels


def install():
    for namespace in ("aten", "torchvision", "bitsandbytes"):
        replace_kernels(namespace)
    torch.backends.cudnn.enabled = False
    torch.backends.cudnn.version = lambda: None
    torch.cuda.CUDAGraph = Graph
    replace_nccl()
    replace_compiler()


def replace_nccl():
    """Gloo for CUDA tensors alone. Like NCCL, it then refuses a CPU tensor."""
    connect = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        return connect("cuda:gloo" if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init_process_group
