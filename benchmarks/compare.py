"""Runs Trainyard and its peers in turn on the same work, and prints medians and ratios.

python benchmarks/compare.py --instructions self_instruct.jsonl --preferences preferences.json
"""

import math
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.racing import Lap, Side, Work, matmul_rate, run_side
from benchmarks.works import language, other_models
from benchmarks.works.settings import Settings
from training.command_line import option, run_command
from training.cpu_tuning import use_onednn_on_amd
from trainyard.cores import usable_cores
from trainyard.errors import UserError

WORKS: dict[str, Callable[[Settings, Path], Work]] = {
    "sft_full": partial(language.sft, "full"),
    "sft_lora": partial(language.sft, "lora"),
    "dpo": language.dpo,
    "two_ranks": language.two_ranks,
    "cosyvoice": other_models.cosyvoice,
    "ernie_sat": other_models.ernie_sat,
    "graphdoc": other_models.graphdoc,
    "linenet": other_models.linenet,
}


@dataclass
class Options(Settings):
    only: list[str] = option([], f"Some of {', '.join(WORKS)}")
    peers: list[str] = option([], "Only the other sides whose names hold one of these")
    repeats: int = option(3, "Runs of each side", at_least=1)


def race(work: Work, sides: Sequence[Side], options: Options) -> dict[str, list[Lap]]:
    """Of a peer's settings that rival each other, all run once and the fastest again."""
    laps: dict[str, list[Lap]] = defaultdict(list)
    for _ in range(options.repeats):
        for side in sides:
            if lap := run_side(side, options.threads or usable_cores(), work.warm_up):
                laps[side.name].append(lap)
                ours = laps[work.sides[0].name][0].first_loss
                if side.same_first_batch and not math.isclose(lap.first_loss, ours, rel_tol=work.loss_tolerance):
                    sys.exit(f"{side.name} starts at the loss {lap.first_loss}, and we at {ours}")
        ran = sorted((side for side in sides if side.name in laps), key=lambda side: -laps[side.name][0].seconds)
        fastest = {side.rivalry or side.name: side for side in ran}
        sides = [side for side in sides if side in fastest.values()]
    return laps


def report(work: Work, laps: dict[str, list[Lap]], rate: float) -> None:
    def median(name: str, figure: str) -> float:
        return statistics.median(getattr(lap, figure) for lap in laps[name])

    ours = work.sides[0].name
    header = ("Runs", f"{work.unit}/s", "Ours is faster by", "Peak MB", "Above weights and Adam", "First step at")
    print(f"\n{work.title}\n\n| Side | {' | '.join(header)} | Of the matmul rate | First loss |")
    print("|---" * 9 + "|")
    for name in laps:
        seconds, peak = median(name, "seconds"), median(name, "peak_mb")
        cells = (
            name,
            len(laps[name]),
            f"{float(f'{work.amount / seconds:.3g}'):,g}",
            f"{seconds / median(ours, 'seconds'):.2f}",
            f"{peak:.0f}",
            f"{peak - work.resident_bytes / 2**20:.0f}" if work.resident_bytes else "",
            f"{median(name, 'startup_seconds'):.1f} s",
            f"{work.operations / seconds / rate:.0%}" if work.operations else "",
            f"{laps[name][0].first_loss:.4g}",
        )
        print(f"| {' | '.join(map(str, cells))} |")
    print(f"\nOurs waits for data {median(ours, 'data_wait'):.1%} of the time. {work.remark}", flush=True)


def main(options: Options) -> None:
    if unknown := set(options.only) - set(WORKS):
        raise UserError(f"--only {min(unknown)} is none of {', '.join(WORKS)}")
    torch.set_num_threads(options.threads or usable_cores())
    rates, device = (
        [matmul_rate(options.precision)],
        torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
    )
    if device == "CPU" and use_onednn_on_amd():
        rates.append(matmul_rate(options.precision))
    shown = ", and with oneDNN ".join(f"{rate / 1e9:.0f}" for rate in rates)
    print(
        f"{device}, {options.precision}, {torch.get_num_threads()} threads. GFLOP/s in a large matmul: {shown}",
        flush=True,
    )
    for name in options.only or WORKS:
        with tempfile.TemporaryDirectory() as scratch:
            work = WORKS[name](options, Path(scratch))
            others = [side for side in work.sides[1:] if any(part in side.name for part in options.peers or [""])]
            report(work, race(work, [work.sides[0], *others], options), max(rates))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
