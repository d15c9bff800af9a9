"""Runs scripts and functions on a card: under `make test-cuda` a real GPU if there is one, else the simulated one."""

import json
import multiprocessing.util
import os
import re
import tempfile
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

from tests.launching import Launch
from tests.simulated_card.card import Card

_FELL_BACK = re.compile(r"is switched off|goes on without|cannot be packed|cannot use a static cache")
_real_server = forkserver.ForkServer()
_simulated_server = forkserver.ForkServer()
_simulated_server.set_forkserver_preload(["tests.simulated_card.preload"])


class CardLaunch(Launch):
    """Naming a `card` always gives the simulated one. So does asking for more ranks than there are GPUs."""

    def __init__(self, script, output_dir=None, *, card=None, ranks=1, before=None, environment=None, **options):
        self.is_simulated = card is not None or torch.cuda.device_count() < ranks
        self._notes_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        # A script sets the second as it imports `modeling`, which the fork server has done long before.
        self._environment = {"DS_ACCELERATOR": "cuda", "USE_HUB_KERNELS": "NO", **(environment or {})}
        if self.is_simulated:
            self._environment = (card or Card()).environment(ranks) | self._environment
            before = partial(_keep_notes, self._notes_file.name, before)
        else:
            self._environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", _first_gpus(ranks))
        super().__init__(script, output_dir, ranks=ranks, before=before, environment=self._environment, **options)

    def start_process(self, process):
        server = _simulated_server if self.is_simulated else _real_server
        with (
            mock.patch.dict(os.environ, self._environment),  # for the server, when it first starts
            mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process),
        ):
            process.start()

    @property
    def notes(self):
        """What rank 0's simulated card has seen, as in `simulated_card/notes.py`."""
        return json.loads(Path(self._notes_file.name).read_text())


def _first_gpus(count):
    return ",".join(map(str, range(count)))


def _keep_notes(path, before, rank):
    from tests.simulated_card.notes import all_notes

    def write():
        Path(path).write_text(json.dumps(all_notes()))

    if rank == 0:
        multiprocessing.util.Finalize(None, write, exitpriority=0)
    if before:
        before(rank)


def run_on_card(script, output_dir=None, *, expect=0, may_fall_back=False, **settings):
    """A run that falls back still exits with 0, so this fails it."""
    launch = CardLaunch(script, output_dir, **settings).wait(expect)
    assert may_fall_back or not _FELL_BACK.search(launch.console), launch.console
    return launch


def call_on_card(function, **arguments):
    """Calls a function of a module in a process that has a card."""
    CardLaunch(partial(function, **arguments)).wait()
