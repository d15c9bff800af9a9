"""A CUDA card without a GPU: true `cuda` tensors in host memory, with real numbers. There are two layers.

1. `runtime.c` takes the place of CUDA's runtime. torch's own autocast, allocator, pinning, autograd threads and choice
   of attention kernel then run as on that card. It refuses to launch kernels, so nothing is skipped in silence.
2. `kernels.py` replaces each CUDA kernel by a function that checks the devices of its arguments, and then runs the
   CPU kernel on the same memory.

It shows nothing about speed, races between streams, NCCL, or the numbers that real kernels and Triton would give.
It needs Linux, a C compiler and the ordinary CUDA wheel of torch, and uses private parts of torch.
"""
