"""The checks that every model's script must pass."""

from functools import partial

from tests import faults
from tests.launching import assert_same_run, run


def assert_survives_a_kill(script, folder, **settings):
    """Kills the last rank in step 4, past a checkpoint at step 2. Returns the unbroken run."""
    settings = {**settings, "save_steps": 2}
    unbroken = run(script, folder / "unbroken", **settings)
    kill = partial(faults.at_step, 4, settings.get("ranks", 1) - 1, faults.die)
    assert run(script, folder / "killed", before=kill, expect=None, **settings).checkpoints == [2]
    assert_same_run(run(script, folder / "killed", **settings), unbroken)
    return unbroken
