"""Dynamo and AOTAutograd trace for CUDA as ever. Their graphs then run on the stand-in kernels."""

import os

import torch

from tests.simulated_card.notes import COMPILED_GRAPHS, TRITON_KERNELS, notes


def replace_compiler():
    compile_for_real = torch.compile
    torch.compile = lambda *args, **kwargs: compile_for_real(*args, **{**kwargs, "backend": backend})


def backend(graph, inputs):
    if os.environ["SIMULATED_TRITON"]:
        build_triton_kernels(graph, inputs)
    compiled = torch._dynamo.lookup_backend(os.environ["SIMULATED_BACKEND"])(graph, inputs)
    code = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code
    notes[COMPILED_GRAPHS][code.co_name] += 1
    return compiled


def build_triton_kernels(graph, inputs):
    """Takes a graph through Inductor, Triton and ptxas, up to the point where its kernels would be loaded."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.nvidia import driver

    def build(kernel, *_args, **_kwargs):
        if not kernel.compile_results:
            kernel.configs = kernel.configs[:1]
            kernel._precompile_worker()
            notes[TRITON_KERNELS][f"sm_{kernel.compile_results[0].kernel.metadata.target.arch}"] += 1

    CachingAutotuner.precompile = build
    driver.CudaUtils = type("CudaUtils", (), {})
    driver.CudaDriver.is_active = staticmethod(lambda: True)
    # Padding is chosen by timing, and the others would load kernels.
    settings = {
        "shape_padding": False,
        "use_static_cuda_launcher": False,
        "fx_graph_cache": False,
        "compile_threads": 1,
    }
    with torch._inductor.config.patch(settings), torch._functorch.config.patch(enable_autograd_cache=False):
        compile_fx(graph, inputs)
