"""Faults to plant in a rank before its script starts. Use them as `before=partial(fault, ...)`."""

import errno
import os
import signal
import time

import psutil
import torch

from training import step
from training.checkpoints import checkpoint
from training.launch import world
from training.run import Run
from trainyard import atomic_files


def _wrap(owner, name, interference):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        interference(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def _before_step(action):
    _wrap(step.Step, "__init__", lambda _self, engine, _task, number, _batches: action(number, engine))


def at_step(number, on_rank, action, rank):
    if rank == on_rank:
        _before_step(lambda current, _engine: action() if current == number else None)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def abort_on_leaving(on_rank, rank):
    """As a library's thread does that outlives the interpreter, but before the ranks have said goodbye."""
    if rank == on_rank:
        world.World.close = lambda _world: os.abort()


def hang():
    time.sleep(600)


def crash():
    raise ZeroDivisionError("planted")


def exhaust_memory():
    torch.empty(2**50)


def signal_self_and_workers(number):
    for _ in range(3):
        for process in [psutil.Process(), *psutil.Process().children()]:
            process.send_signal(number)


def die_at_disk_flush(count, on_rank, rank):
    """Every durable write ends in a flush, so a count picks a moment inside some save."""
    flushes = []

    def count_down(path):
        if "checkpoint-" in str(path):
            flushes.append(path)
            if len(flushes) == count:
                die()

    if rank == on_rank:
        _wrap(atomic_files, "flush_to_disk", count_down)


def die_while_exporting(rank):
    _wrap(atomic_files, "publish_folder", lambda _draft, folder: die() if folder.name == "final" else None)


def fill_disk_at(checkpoint_name, on_rank, rank):
    def fail(path, _content):
        if checkpoint_name in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if rank == on_rank:
        _wrap(checkpoint, "_write_file", fail)


def use_tiny_shards(rank):
    checkpoint.SHARD_BYTES = 200


def prepare_slowly(seconds, rank):
    original = Run.prepare
    Run.prepare = lambda self, work: original(self, lambda: (time.sleep(seconds), work())[1])


class _NanGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


def plant_nan(module_name, steps, direction, on_rank, rank, once=False):
    """With `once`, the replay of the step is clean, as after a passing hardware fault."""
    armed, planted = [], []

    def arm(number, engine):
        armed[:] = [True] if number in steps and rank == on_rank else []
        if not planted:
            module = engine.model.get_submodule(module_name)
            planted.append(module.forward)
            module.forward = lambda *args: spoil(planted[0](*args), module.training)

    def spoil(output, training):
        if not (armed and training):
            return output
        if once:
            armed.clear()
        return output * torch.nan if direction == "forward" else _NanGradient.apply(output)

    _before_step(arm)


def allow_fp16(rank):
    """A CPU without fp16 kernels still computes it, slowly."""
    from deepspeed.accelerator import get_accelerator

    from training.launch import startup

    startup.supports = world.supports = lambda precision: True
    type(get_accelerator()).is_fp16_supported = lambda self: True
