"""Faults to plant in the simulated card, as a bad driver, compiler or GPU would have them. Use them as `before=`."""

import os
import signal

import torch

from llm_training.generation import static_cache
from modeling.packed_attention import Packing
from tests.simulated_card import compiler, graphs, stand_ins
from training.launch import world


def on_rank(number, fault, rank):
    if rank == number:
        fault(rank)


def attention_gradients_too_large(_rank):
    """In every attention kernel of the card."""
    honest = stand_ins.attend_backward
    stand_ins.attend_backward = lambda *arguments: [4 * gradient for gradient in honest(*arguments)]


def _in_flash_backward(action):
    honest = stand_ins.packed_rows

    def packed_rows(tensors, *others):
        if len(tensors) == 4:  # the backward pass also brings a gradient
            tensors = action(tensors)
        return honest(tensors, *others)

    stand_ins.packed_rows = packed_rows


def flash_gradients_too_large(_rank):
    _in_flash_backward(lambda tensors: [*tensors[:3], 4 * tensors[3]])


def flash_backward_raises(_rank):
    def fail(_tensors):
        raise RuntimeError("CUDA error: no kernel image is available")

    _in_flash_backward(fail)


def flash_backward_kills(_rank):
    _in_flash_backward(lambda _tensors: os.kill(os.getpid(), signal.SIGKILL))


def head_gradient_lost(_rank):
    """In the product with which the chunked loss adds up its head's gradient."""
    honest = torch.addmm
    torch.addmm = lambda *factors, out_dtype=None, **settings: None if out_dtype else honest(*factors, **settings)


def _in_compiled_graphs(of_function, change):
    honest = compiler.backend

    def backend(graph, inputs):
        code = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code
        compiled = honest(graph, inputs)
        if not code.co_name.startswith(of_function):
            return compiled
        return lambda *arguments: [change(each) if is_float(each) else each for each in compiled(*arguments)]

    def is_float(value):
        return torch.is_tensor(value) and value.is_floating_point()

    compiler.backend = backend


def compiled_block_wrong(_rank):
    _in_compiled_graphs("forward", lambda result: 1.5 * result)


def compiled_block_gradients_wrong(_rank):
    _in_compiled_graphs("forward", lambda result: 2 * result - result.detach())


def compiled_loss_wrong(_rank):
    _in_compiled_graphs("_score", lambda result: 1.5 * result)


def compiled_decoding_wrong(_rank):
    _in_compiled_graphs("__call__", lambda result: -result)


def capture_fails(_rank):
    def record(*_arguments):
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    graphs.Graph.record = record


def replay_skips_a_kernel(_rank):
    """The last one, which writes the step's result."""
    honest = graphs.Graph.capture_end

    def capture_end(graph):
        honest(graph)
        graph.calls.pop()

    graphs.Graph.capture_end = capture_end


def counter_leaves_the_graph(_rank):
    """A step that makes a new tensor, where it must write into the one that the graph reads."""
    honest = static_cache.StaticDecoder._append

    def append(decoder, logits):
        decoder._count = decoder._count.clone()
        honest(decoder, logits)

    static_cache.StaticDecoder._append = append


def graph_keeps_old_weights(_rank):
    """The first rollout's graph is right. Later ones read the matrices that the first has seen."""
    honest = graphs.Graph.record
    first_seen = []

    def capture_begin(graph, *arguments, begin=graphs.Graph.capture_begin, **settings):
        begin(graph, *arguments, **settings)
        graph.products = 0

    def record(graph, call, written):
        named = call.args[0]
        if "mat2" in named:
            if graph.products == len(first_seen):
                first_seen.append(graphs.on_host(named["mat2"]).clone())
            named["mat2"] = first_seen[graph.products]
            graph.products += 1
        return honest(graph, call, written)

    graphs.Graph.capture_begin = capture_begin
    graphs.Graph.record = record


def boundaries_left_on_the_host(_rank):
    honest = Packing.of
    Packing.of = lambda lengths, _device: honest(lengths, torch.device("cpu"))


def host_tensor_sent_to_nccl(_rank):
    world.World.max = lambda _world, values: torch.distributed.all_reduce(torch.tensor(values))
