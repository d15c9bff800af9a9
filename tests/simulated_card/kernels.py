"""Replaces each CUDA kernel by a function that checks devices, and then runs the CPU's kernel on the same memory."""

import importlib
import warnings
from functools import partial

import torch

from tests.simulated_card.graphs import Graph
from tests.simulated_card.memory import CPU, HALF, map_tensors, on_card, on_host, tensors_in
from tests.simulated_card.notes import KERNELS, WAITS, note, notes
from tests.simulated_card.stand_ins import STAND_INS

aten = torch.ops.aten
# These launch no kernel, so torch's own code for CUDA serves.
NATIVE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "_efficientzerotensor", "_fused_sdp_choice"}
# These have no CUDA kernel of their own, but would go on to cuDNN or to a kernel without the dispatcher.
ALSO_REPLACED = ["copy_", "convolution", "convolution_backward"]
# The arguments that CUDA accepts on the host, apart from tensors of no dimensions.
MAY_BE_ON_HOST = {"indices", "input_lengths", "target_lengths", "batch_sizes", "scalars"}
# A CPU is slow at these in 16 bits. Like tensor cores, the stand-in adds in fp32 and rounds once.
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
# On CUDA, these refuse to run under `torch.use_deterministic_algorithms(True)`.
NOT_DETERMINISTIC = {
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward", "_adaptive_avg_pool2d_backward", "avg_pool3d_backward"),
    *("_adaptive_avg_pool3d_backward", "adaptive_max_pool2d_backward", "upsample_linear1d_backward", "histc"),
    *("upsample_bicubic2d_backward", "reflection_pad1d_backward", "reflection_pad3d_backward", "_ctc_loss_backward"),
    *("nll_loss2d_forward", "put_"),
}
_libraries = []  # the kernels stay registered for as long as these live


class Kernel:
    """Stands in for the CUDA kernel of one operator."""

    def __init__(self, operator):
        self.operator = operator
        self.name = operator._opname
        self.names = [argument.name for argument in operator._schema.arguments]
        self.written = [
            each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        self.outs = [each.name for each in operator._schema.arguments if each.is_out]
        self.tensors = [each.name for each in operator._schema.arguments if str(each.type) == "Tensor"]
        self.compute = STAND_INS.get(str(operator), operator)

    @torch.compiler.disable
    def __call__(self, *args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            named = {**dict(zip(self.names, args, strict=False)), **kwargs}
            device = self.check_devices(named)
            notes[KERNELS][self.name] += 1
            note_hazards(self, named)
            call = partial(self.run, named, len(args), device)
            if Graph.capturing is None:
                return call()
            return Graph.capturing.record(call, [each for name in self.written for each in tensors_in(named.get(name))])

    def check_devices(self, named):
        tensors = [(name, tensor) for name, value in named.items() for tensor in tensors_in(value)]
        cards = [tensor.device for _, tensor in tensors if tensor.is_cuda]
        device = cards[0] if cards else named.get("device") or named["generator"].device
        if self.name in ("copy_", "_foreach_copy_"):
            return device
        for name, tensor in tensors:
            is_a_number = tensor.ndim == 0 and name not in self.written and not self.name.startswith("_fused_")
            may_be_on_host = is_a_number or (name in MAY_BE_ON_HOST and tensors[0][1].is_cuda)
            if tensor.device != device and not (tensor.is_cpu and may_be_on_host):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but `{name}` of {self.operator} is on "
                    f"{tensor.device} and others are on {device}"
                )
        if named.get("generator") is not None and named["generator"].device.type != "cuda":
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return device

    def run(self, named, positional, device):
        host = {name: map_tensors(on_host, value) for name, value in named.items()}
        for name in self.outs:  # the kernel may have to resize them
            host[name] = map_tensors(torch.clone, host[name])
        if host.get("device"):
            host["device"] = CPU
        if host.get("generator") is not None:
            host["generator"] = host_generator(host["generator"])
        dtypes = {tensor.dtype for value in host.values() for tensor in tensors_in(value)}
        widens = self.name in PRODUCTS and self.compute is self.operator and not self.written
        half = dtypes.pop() if widens and len(dtypes) == 1 and dtypes <= set(HALF) else None
        if half:
            host = {name: map_tensors(torch.Tensor.float, value) for name, value in host.items()}

        compute = self.compute
        if any(isinstance(host[name], int | float) for name in self.tensors):  # as in `x % 2`
            compute = self.operator.overloadpacket
        result = compute(*list(host.values())[:positional], **dict(list(host.items())[positional:]))

        originals = {}
        for name in self.written:
            for original, changed in zip(tensors_in(named.get(name)), tensors_in(host.get(name)), strict=True):
                if name in self.outs:
                    on_host(original if original.shape == changed.shape else original.resize_(changed.shape)).copy_(
                        changed
                    )
                originals[id(changed)] = original

        def back(tensor):
            return (
                originals[id(tensor)] if id(tensor) in originals else on_card(tensor.to(half or tensor.dtype), device)
            )

        return map_tensors(back, result)


def host_generator(generator):
    """Draws without a generator use the CPU's, so that a run in fp32 can be compared with a run on the CPU."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed((generator.initial_seed() + 1_000_003 * offset) % 2**63)


def note_hazards(kernel, named):
    name = kernel.name
    tags = kernel.operator.tags
    if name == "copy_":
        target, source = named["self"], named["src"]
        if target.is_cpu and named.get("non_blocking"):
            note("Copies to the host that nothing waits for")
        if target.is_cuda != source.is_cuda and not named.get("non_blocking"):
            wait_for_card()
    elif name in ("index", "_index_put_impl_"):
        indices = tensors_in(named["indices"])
        if any(index.dtype == torch.bool or (index.is_cpu and index.ndim) for index in indices):
            wait_for_card()
    elif torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        if named.get("output_size") is None:
            wait_for_card()
    elif name == "bmm" and kernel.operator is aten.bmm.default and named["self"].shape[2] == 1:
        note("Triton kernels outside torch.compile, which need a C compiler")
    elif name.startswith("_fused_adam"):
        for tensors in zip(*(named[part] for part in ("self", "grads", "exp_avgs", "exp_avg_sqs")), strict=True):
            layouts = {tuple(each.stride(dim) for dim in range(each.ndim) if each.shape[dim] > 1) for each in tensors}
            if len(layouts) > 1:
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    if name in NOT_DETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")


def wait_for_card():
    if Graph.capturing is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if torch.cuda.get_sync_debug_mode() == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    note(WAITS)


def replace_kernels(namespace):
    """Of torch itself, as "aten", or of a package that brings operators of its own."""
    importlib.import_module(namespace if namespace != "aten" else "torch")
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    for full_name in torch._C._dispatch_get_all_op_names():
        owner, _, name = full_name.partition("::")
        if owner != namespace:
            continue
        base, _, overload = name.partition(".")
        if base in NATIVE or not (
            name in ALSO_REPLACED or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        ):
            continue
        operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        if not operator.is_view:
            with warnings.catch_warnings(action="ignore"):
                library.impl(name, Kernel(operator), "CUDA", allow_override=True)
