"""Runs a script on the simulated card.

python -m tests.simulated_card scripts/train_llm.py --max_steps 3
python -m tests.simulated_card --card t4 --memory_gb 0.5 scripts/train_cosyvoice.py --max_tokens_per_device auto
python -m torch.distributed.run --nproc_per_node 2 -m tests.simulated_card scripts/train_grpo.py --deepspeed zero3
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

from tests.simulated_card.card import MODELS, Card

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--card", choices=MODELS, default="h100")
parser.add_argument("--memory_gb", type=float, help="The card's memory, if not its usual one")
parser.add_argument("--inductor", action="store_true", help="Also build each graph's Triton kernels for the card")
parser.add_argument("script")
parser.add_argument("flags", nargs=argparse.REMAINDER)
options = parser.parse_args()

if "SIMULATED_NAME" not in os.environ:  # the runtime must be loaded before torch is, so the interpreter starts again
    card = Card(options.card, options.memory_gb, options.inductor)
    environment = card.environment(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    os.execve(sys.executable, sys.orig_argv, {**os.environ, **environment})

from tests.simulated_card.install import install  # noqa: E402
from tests.simulated_card.notes import summary  # noqa: E402

install()
sys.argv = [options.script, *options.flags]
sys.path[0] = str(Path(options.script).resolve().parent)
try:
    runpy.run_path(options.script, run_name="__main__")
finally:
    if os.environ.get("RANK", "0") == "0":
        print(summary(), file=sys.stderr)
