"""The doctor's checks in their order, with the advice for each."""

import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from inference.doctor import machine, speeds
from inference.doctor import workloads as works
from inference.doctor.layouts import Layouts
from inference.doctor.report import Finding, Report
from modeling.cosyvoice.config import OFFICIAL_BACKBONE
from training.compiling import keep_compiled_code_in
from training.engines.verdicts import Verdicts
from training.launch.launcher import check_launch
from training.launch.startup import settle_device
from training.launch.world import World
from training.options import DTYPES, Precision, TrainingOptions
from trainyard import fast_paths, run_folder
from trainyard.cache_root import cache_root
from trainyard.errors import ExplainedError

Examine = Callable[[], list[Finding]]
MOST_TOKENS = 8000
LEAST_TOKENS = 1000
SMALL_STEP_TOKENS = 600
# What a step of CosyVoice2 needs without compiling, in 16 bits.
RESIDENT_BYTES = 10e9
BYTES_PER_TOKEN = 1.6e6
OPERATIONS_PER_TOKEN = 2.3e9
MOST_SECONDS_PER_STEP = 1.0

ADVICE = {
    "start": "See docs/clusters.md for the launch commands, drivers and wheels",
    "versions": "Use one environment or one image on all nodes",
    "cards": "See docs/clusters.md for drivers and wheels",
    "compiler": "Until then, runs go on without compiling, at about two thirds of the speed",
    "all_reduce": "Run again with NCCL_DEBUG=INFO. Name your network in NCCL_SOCKET_IFNAME, or try NCCL_P2P_DISABLE=1",
    "run_folder": "Give an --output_dir that all nodes share and can write. On Lustre, mount it with the flock option",
    "fast_paths": (
        "Runs switch such a path off by themselves, and are then right but slower. To get it back, install the "
        "versions of requirements.txt and a current driver. If only some cards fail, have them tested"
    ),
    "zero": "Install the DeepSpeed of requirements.txt. Until this check passes, train without --deepspeed",
    "save_and_resume": "Do not start a long run. Check the disk of --output_dir, and the findings above",
    "model": "Check the name or the path. Download a damaged model again, or log in with `hf auth login`",
}


def largest_step(world: World, precision: Precision) -> tuple[works.Shape, int, str]:
    """CosyVoice2's shape, with as many tokens as memory and time allow. Else a small one."""
    tokens = 0.0
    if world.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(world.device)
        by_memory = (0.85 * free - RESIDENT_BYTES) / (BYTES_PER_TOKEN * DTYPES[precision].itemsize / 2)
        by_time = MOST_SECONDS_PER_STEP * machine.matmul_rate(world.device, precision) / OPERATIONS_PER_TOKEN
        tokens = min(world.gather(min(by_memory, by_time, MOST_TOKENS)))
    if tokens < LEAST_TOKENS:
        return works.SMALL, SMALL_STEP_TOKENS, "a small model, since CosyVoice2 is too large or slow here"
    return OFFICIAL_BACKBONE, int(tokens), f"CosyVoice2's shape, {int(tokens):,} tokens a step"


def check_fast_paths(report: Report, world: World, settings: TrainingOptions, folder: Path) -> None:
    precision = settings.precision or "fp32"
    device = world.device
    on_gpu = device.type == "cuda"
    verdicts = Verdicts(folder, world, settings, report=lambda **_status: None)
    shape, tokens, title = largest_step(world, precision)
    task = works.speech_task(shape, tokens, compiles=on_gpu)
    advice = ADVICE["fast_paths"]
    report.check(world, "training_step", advice, partial(speeds.check_step, task, title, settings, world, verdicts))

    outside_the_step = {fast_paths.PACKED_ROWS: partial(works.scoring_text, shape, device, DTYPES[precision])}
    if on_gpu:
        outside_the_step[fast_paths.CUDA_GRAPHS] = partial(works.speaking, shape, device)
        outside_the_step[fast_paths.COMPILED_DECODING] = partial(works.rolling_out, shape, device, DTYPES[precision])
    for path, prepare in outside_the_step.items():
        report.check(world, path, advice, partial(speeds.check_alone, path, prepare, world, verdicts))


def check_all(
    report: Report, world: World, settings: TrainingOptions, folder: Path, examine_model: Examine | None
) -> None:
    def check(name: str, examine: Examine) -> None:
        report.check(world, name, ADVICE[name], examine)

    check("versions", partial(machine.check_versions, world))
    check("cards", partial(machine.check_cards, world, settings.precision or "fp32"))
    check("compiler", partial(machine.check_compiler, world))
    check("all_reduce", partial(machine.check_all_reduce, world))
    check("run_folder", partial(machine.check_shared_folder, world, folder))
    if {"versions", "all_reduce", "run_folder"} & set(report.failures):
        report.add(Finding("training", "skipped", "no run can start until the failures above are mended"))
        return

    check_fast_paths(report, world, settings, folder)
    layouts = Layouts(works.speech_task(works.SMALL, SMALL_STEP_TOKENS * min(world.size, 8)), world)
    check("zero", layouts.check_zero)
    check("save_and_resume", partial(layouts.check_resume, folder))
    if examine_model:
        check("model", partial(world.on_main, examine_model))


def check_machine(report: Report, settings: TrainingOptions, output_dir: Path, examine_model: Examine | None) -> bool:
    """Connects the ranks as a run does, and adds every finding to the report. Returns whether this is rank 0."""
    try:
        check_launch()
        settle_device(settings)
        world = World(settings, with_deepspeed=True)
    except (ExplainedError, RuntimeError) as error:
        report.add(Finding("start", "failed", str(error), ADVICE["start"]))
        return False

    torch.backends.cuda.enable_cudnn_sdp(False)  # as in a run
    keep_compiled_code_in(cache_root(None) / "compiled" / f"rank-{world.rank}")
    folder = output_dir / world.on_main(lambda: f".doctor-{uuid.uuid4().hex}")
    with suppress(OSError):  # the check of the run folder reports that
        (folder / run_folder.LOGS).mkdir(parents=True, exist_ok=True)
    try:
        check_all(report, world, settings, folder, examine_model)
        world.close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return world.is_main
