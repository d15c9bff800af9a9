"""Where the numbers go: `metrics.jsonl`, the console, TensorBoard and Accelerate's trackers. Rank 0 only."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from tqdm import tqdm

from training.launch.folder import Folder
from training.task import Audio
from trainyard import atomic_files, run_folder

logger = logging.getLogger(__name__)


def finite_or_null(record: Mapping[str, Any]) -> dict[str, Any]:
    """Strict JSON has no NaN."""
    return {name: None if value is None or not math.isfinite(value) else value for name, value in record.items()}


class Reporter:
    def __init__(
        self,
        folder: Folder,
        report_to: Sequence[str],
        config: dict[str, Any],
        steps: range,
        evaluated_step: int,
    ) -> None:
        """`steps` runs from the last completed step to the total. Records of later steps are dropped."""
        self._steps = steps
        self._started = time.monotonic()
        path = folder.path / run_folder.METRICS
        _rewind(path, steps.start, evaluated_step)
        self._metrics = path.open("a", encoding="utf-8")
        self._trackers = [_start_tracker(name, folder, config) for name in report_to if name != "tensorboard"]
        self._tensorboard = None
        if "tensorboard" in report_to:
            from torch.utils.tensorboard import SummaryWriter

            first_new_step = steps.start + 1 if evaluated_step >= 0 or steps.start else 0
            self._tensorboard = SummaryWriter(str(folder.path / run_folder.TENSORBOARD), purge_step=first_new_step)
        # `accelerate launch` pipes stderr, so only stdout can be a terminal.
        hidden = not sys.stdout.isatty() or not steps
        self._bar = tqdm(initial=steps.start, total=steps.stop, unit="step", file=sys.stdout, disable=hidden)

    def advance(self) -> None:
        self._bar.update()

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        values = finite_or_null(values)
        self._metrics.write(json.dumps({"step": step, **values}) + "\n")
        self._metrics.flush()
        numbers = {name: value for name, value in values.items() if value is not None}
        for tracker in self._trackers:
            tracker.log(numbers, step=step)
        if self._tensorboard:
            for name, value in numbers.items():
                tag = name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
                self._tensorboard.add_scalar(tag, value, step)
        shown = "  ".join(
            f"{name} {value:.{0 if value >= 1000 else 4}{'f' if value >= 1000 else 'g'}}"
            for name, value in numbers.items()
        )
        logger.info(
            "step %d/%d  %s%s", step, self._steps.stop, shown, self._time_left(step) if "loss" in values else ""
        )

    def _time_left(self, step: int) -> str:
        return f"  [{tqdm.format_interval(self.seconds_left(step))} left]"

    def seconds_left(self, step: int) -> int:
        return round((time.monotonic() - self._started) / (step - self._steps.start) * (self._steps.stop - step))

    def show(self, step: int, media: Mapping[str, Audio | torch.Tensor]) -> None:
        if self._tensorboard:
            for name, item in media.items():
                if isinstance(item, Audio):
                    self._tensorboard.add_audio(f"eval/{name}", item.samples, step, item.sample_rate)
                else:
                    self._tensorboard.add_image(f"eval/{name}", item, step)
            self._tensorboard.flush()  # or a viewer would wait two minutes for them

    def flush(self) -> None:
        """Call this before a checkpoint, which must never be ahead of the records."""
        os.fsync(self._metrics.fileno())
        if self._tensorboard:
            self._tensorboard.flush()

    def close(self) -> None:
        self._bar.close()
        self._metrics.close()
        if self._tensorboard:
            self._tensorboard.close()
        for tracker in self._trackers:
            tracker.finish()


def _rewind(path: Path, step: int, evaluated_step: int) -> None:
    """Drops the records that the run will write again, and a line that a kill cut short."""
    if not path.exists():
        return
    kept = []
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if record["step"] <= (evaluated_step if "eval_loss" in record else step):
            kept.append(line + "\n")
    atomic_files.write_text(path, "".join(kept))


def _start_tracker(name: str, folder: Folder, config: dict[str, Any]) -> Any:
    """Starts one of Accelerate's trackers so that a resumed run continues the tracker's run."""
    run_id = folder.record["run_id"]
    run_name = folder.path.name
    known_id = folder.record.get(f"{name}_id")
    settings: dict[str, dict[str, Any]] = {
        "wandb": {"id": run_id, "name": run_name, "resume": "allow", "dir": str(folder.path)},
        "swanlab": {"id": run_id[:21], "experiment_name": run_name, "resume": "allow"},
        "trackio": {"name": f"{run_name}-{run_id[:8]}", "resume": "allow"},
        "comet_ml": {"experiment_key": run_id},
        "mlflow": {"run_id": known_id} if known_id else {"run_name": run_name},
    }
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    directory = [str(folder.path)] if tracker_class.requires_logging_directory else []
    projects = {"wandb": os.environ.get("WANDB_PROJECT"), "comet_ml": os.environ.get("COMET_PROJECT_NAME")}
    project = projects.get(name) or "trainyard"
    tracker = tracker_class(project, *directory, **settings.get(name, {}))
    tracker.start()
    if name == "mlflow":  # it chooses the id itself
        folder.update_record(mlflow_id=tracker.tracker.info.run_id)
    if not known_id:  # MLflow refuses to change a stored value
        tracker.store_init_configuration(config)
    return tracker
