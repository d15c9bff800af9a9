"""What the card has seen: its kernels, the lines that wait for it, and the graphs that were compiled."""

import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch

WAITS = "Waits for the card"
CUDNN_SHAPES = "Shapes that cuDNN's attention plans for"
COMPILED_GRAPHS = "Compiled graphs"
GRAPH_BREAKS = "Graph breaks"
TRITON_KERNELS = "Triton kernels"
CUDA_GRAPHS = "CUDA graphs"
KERNELS = "Kernels"
_OWN_FOLDER = str(Path(__file__).parent)

notes = defaultdict(Counter)


def note(kind):
    """Counts the innermost line outside the libraries."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if "torch/distributed" in path:  # gloo goes through the host, and NCCL does not
            return
        if "site-packages" not in path and not path.startswith(("<", sys.base_prefix, _OWN_FOLDER)):
            notes[kind][f"{os.path.relpath(path)}:{frame.f_lineno}"] += 1
            return
        frame = frame.f_back
    notes[kind]["a library's thread"] += 1


def all_notes():
    breaks = Counter()
    for reason, count in torch._dynamo.utils.counters["graph_break"].items():
        breaks[reason.partition("\n")[0]] += count
    return {**notes, GRAPH_BREAKS: breaks}


def summary():
    peak = torch.cuda.max_memory_allocated() / 2**20
    lines = [f"Simulated {os.environ['SIMULATED_NAME']}: {notes[KERNELS].total():,} kernels, peak {peak:.0f} MB"]
    for kind, places in all_notes().items():
        if places:
            counts = ", ".join(f"{place} x{count}" for place, count in places.most_common(8))
            lines.append(f"  {kind} ({len(places)}): {counts}")
    return "\n".join(lines)
