"""What a step of ERNIE-SAT, GraphDoc or LineNet asks of a device. All devices take the same path."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from modeling.bins import Bins
from modeling.ernie_sat.sequences import Sequences
from modeling.image_backbone import BackboneConfig
from tests.model_batches import ernie_sat, graphdoc, linenet, train_step
from training.compiling import compile_blocks

pytestmark = pytest.mark.slow

CASES = {
    "ernie_sat": ernie_sat,
    "graphdoc": graphdoc,
    "graphdoc_swin": partial(graphdoc, "swin_t", stages=1),
    "linenet": linenet,
}


def uneven(rows):
    return [3 + 7 * row % 17 for row in range(rows)]


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def on_meta(case, sizes):
    """The meta device has shapes and no values, so any read of a value fails there."""
    return case.build_model().to("meta"), tree_map_only(torch.Tensor, lambda each: each.to("meta"), case.batch(sizes))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = 0
        self.bytes_made = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.launches += 1
            self.bytes_made += sum(tensor.nbytes for tensor in tensors_in(result))
        return result


def operations_of(case, sizes):
    model, batch = case.build_model(), case.batch(sizes)
    with Operations() as operations:
        train_step(model, batch)
    return operations


class NoWaitingCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta and not kwargs.get("non_blocking"):
            assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), "a copy from a list"
            assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors_in(args)), "a copy from the host"
            if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
                assert not any(isinstance(index, list) for index in args[1]), "a copy of a list of indices"
        return result


@pytest.mark.parametrize("name", CASES)
def test_more_rows_take_no_more_launches_or_copies(name):
    case = CASES[name]()
    operations_of(case, uneven(2))  # Swin works out its windows once
    assert operations_of(case, uneven(32)).launches <= 1.05 * operations_of(case, uneven(4)).launches
    assert len(tensors_in(case.batch(uneven(32)))) == len(tensors_in(case.batch(uneven(4))))


@pytest.mark.parametrize("name", CASES)
def test_the_host_never_waits_for_the_device(name):
    model, batch = on_meta(CASES[name](), uneven(4))
    with NoWaitingCopies():
        sums = train_step(model, batch)
    assert all(value.is_meta for value in sums.values())


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: values.unique(),
        lambda values: values[values > 0],
        lambda values: values.new_tensor([1, 2]),
        lambda values: torch.ones(2).to(values.device),
    ],
)
def test_each_kind_of_wait_would_be_noticed(wait):
    values = torch.ones(2, device="meta")
    with pytest.raises((RuntimeError, AssertionError)), NoWaitingCopies():
        wait(values)


@pytest.mark.parametrize(("name", "long"), [("ernie_sat", 150), ("graphdoc", 600)])
def test_a_long_row_among_short_ones_costs_about_what_they_cost_apart(name, long):
    case, short = CASES[name](), [4] * 31
    apart = operations_of(case, [long]).bytes_made + operations_of(case, short).bytes_made
    assert operations_of(case, [long, *short]).bytes_made < 2 * apart


def test_bins_hold_each_sequence_whole_and_apart():
    lengths = [5, 14, 1, 9, 2, 7]
    bins, values = Bins.of(lengths, torch.device("cpu")), torch.arange(1, 7).repeat_interleave(torch.tensor(lengths))
    binned = bins.fill(values)
    assert binned.shape == (3, 16) and torch.equal(bins.unpack(binned), values)
    assert torch.equal(bins.unpack(bins.ends - bins.starts), torch.tensor(lengths)[values - 1])
    together = (binned[:, :, None] == binned[:, None]) & (binned[:, None] > 0)
    assert torch.equal(bins.same_sequence(), together | torch.eye(16, dtype=torch.bool))


def test_the_depthwise_convolution_meets_few_lengths():
    rooms = {length: Sequences([length], torch.device("cpu")).spaced(3)[1] for length in range(8200, 16384, 50)}
    assert len(set(rooms.values())) == 8
    assert all(length <= room <= 1.125 * length for length, room in rooms.items())


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Compiles as a run does, but stops short of generating code, and allows no break in a graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()
    torch.compiler.set_stance("default")


@pytest.mark.parametrize(
    ("name", "graphs", "recomputes"), [("ernie_sat", 2, True), ("graphdoc_swin", 2, False), ("linenet", 2, False)]
)
def test_blocks_share_whole_graphs_that_fit_later_batches(name, graphs, recomputes, compiled_graphs):
    case = partial(graphdoc, "swin_t", stages=1, terms=["mlm"])() if name == "graphdoc_swin" else CASES[name]()
    eager, compiled = case.build_model(), case.build_model()
    compiled.load_state_dict(eager.state_dict())
    compile_blocks(compiled.blocks())
    if recomputes:
        compiled.recompute_blocks()
    # A convolution over a single image has a graph of its own.
    fewest = [[30]] if name == "ernie_sat" else []
    for sizes in (uneven(5), uneven(11), [2, 1], [40, 3, 3], *fewest):
        batch = case.batch(sizes)
        torch.testing.assert_close(train_step(compiled, batch), train_step(eager, batch), rtol=1e-4, atol=1e-4)
        assert len(compiled_graphs) == graphs, sizes
    for ours, plain in zip(compiled.parameters(), eager.parameters(), strict=True):
        assert torch.dist(ours.grad, plain.grad) <= 1e-3 * plain.grad.norm() + 1e-2
    torch.testing.assert_close(list(compiled.buffers()), list(eager.buffers()))


def depthwise_backward_flops(grad_output, _input, weight, *settings, **_):
    """torch's own formula for the weight's gradient overlooks groups."""
    wanted_gradients = sum(settings[7][:2])
    return wanted_gradients * 2 * grad_output.numel() * weight[1:].numel()


PUBLISHED_RESNET = BackboneConfig("resnet50", 256, pretrained=True)


@pytest.mark.parametrize(
    "make_case",
    [
        partial(ernie_sat, width=384, inner=1536, blocks=1),
        partial(graphdoc, None, width=768, layers=3),
        partial(graphdoc, "swin_t", stages=4, channels=256, width=768, layers=12, image_size=512),
        partial(linenet, PUBLISHED_RESNET, image_size=512, dim_loi=128, dim_fc=1024),
    ],
    ids=["ernie_sat", "graphdoc_text", "graphdoc", "linenet"],
)
def test_flops_are_those_that_torch_counts(make_case):
    case = make_case()
    with torch.device("meta"):
        model = case.build_model()
    batch = tree_map_only(torch.Tensor, lambda each: each.to("meta"), case.batch([50, 31, 64, 45]))
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: depthwise_backward_flops}
    ) as counter:
        train_step(model, batch)
    assert case.flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.1)


def test_flops_of_the_box_branch_are_those_that_torch_counts():
    case = linenet(BackboneConfig("resnet_tiny", 16, 3), image_size=192, dim_fc=64, box_branch=True)
    batch = case.batch([9])
    with FlopCounterMode(display=False) as counter:
        train_step(case.build_model(), batch)
    assert case.flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.1)
