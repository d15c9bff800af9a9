"""Checks that this machine or cluster trains correctly and fast. Start it as you start your runs.

trainyard --num_processes 8 doctor --output doctor.json
sbatch --nodes 2 --gpus-per-node 8 slurm/train.sbatch doctor --output_dir /shared/runs
python scripts/doctor.py --model FunAudioLLM/CosyVoice2-0.5B
"""

import logging
import os
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trainyard.quick_imports

from inference.doctor.checks import check_machine
from inference.doctor.report import Report
from inference.doctor.weights import check_weights
from training.command_line import option, run_command
from training.launch.launcher import without_local_rank
from training.options import Precision, TrainingOptions
from trainyard import logs
from trainyard.outputs import check_free
from trainyard.signals import STOP_SIGNALS


@dataclass
class Options:
    output: str | None = option(None, "Also write the findings to this JSON file, without secrets or home paths")
    overwrite: bool = option(False, "Replace the output if it exists")
    output_dir: str = option("outputs", "Where your runs will be. The doctor tries a folder of its own in it")
    precision: Precision | None = option(None, "Default: bf16 where a GPU has it, else fp32")
    use_cpu: bool = option(False, "Check the CPU, even where there is a GPU")
    ddp_timeout: int = option(300, "Seconds that a rank waits for the others", at_least=1)
    model: str | None = option(None, "Also check these weights: a hub id or a folder", is_path=True)
    text: str = option("The train leaves the station early in the morning.", "What --model speaks or reads")
    asr_model: str = option("openai/whisper-base", "The Whisper that listens to a speech model", is_path=True)
    trust_remote_code: bool = option(False, "Run the Python code that comes with --model")


def main(options: Options) -> None:
    rank = int(os.environ.get("RANK", "0"))
    logs.log_to_console(rank)
    logging.disable(logging.INFO)  # the findings say it all
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the `trainyard` command starts us with them blocked
    output = Path(options.output).expanduser() if options.output else None
    if output:
        check_free(output, options.overwrite)
    report = Report(output)
    settings = TrainingOptions(precision=options.precision, use_cpu=options.use_cpu, ddp_timeout=options.ddp_timeout)
    examine_model = None
    if options.model:
        examine_model = partial(
            check_weights, options.model, options.text, options.asr_model, options.trust_remote_code
        )
    is_main = check_machine(report, settings, Path(options.output_dir).expanduser().absolute(), examine_model)
    if is_main:
        print(f"These checks failed: {', '.join(report.failures)}" if report.failures else "No check failed")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    sys.argv[1:] = without_local_rank(sys.argv[1:])
    run_command(Options, main, __doc__)
