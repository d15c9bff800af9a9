"""What every model's preparation shares: which files to read, and doing the work once."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from data_prep.cache import Watch, cached
from data_prep.parallel import Workers, start_workers
from data_prep.prepared import REPORT, SPLITS, has_report, read_report
from data_prep.rows import log_summary
from trainyard import durable

logger = logging.getLogger(__name__)
Report = dict[str, Any]


@dataclass
class Sources:
    """Each model's `DataSettings` adds its own to these."""

    train_data: list[str]
    eval_data: list[str] = field(default_factory=list)
    eval_ratio: float = 0.05
    seed: int = 42
    skip_bad_rows: bool = False

    @classmethod
    def from_options(cls, options: Any, sample: Callable[[], Path] | None, **own: Any) -> Self:
        """From a script's options. `sample` gives its built-in data, unless it can do without any."""
        train_data = options.train_data
        if options.eval_only and options.eval_data:
            train_data = []
        elif sample and not train_data:
            logger.info("There is no --train_data, so this run uses the built-in sample")
            train_data = [str(sample())]
        skip_bad_rows = options.on_bad_rows == "skip"
        return cls(train_data, options.eval_data, options.eval_ratio, options.seed, skip_bad_rows, **own)

    @property
    def by_split(self) -> dict[str, list[str]]:
        return {"train": self.train_data, "eval": self.eval_data}


def prepare_once(
    name: str,
    identity: Mapping[str, Any],
    write: Callable[[Path, Watch, Workers], Report],
    cache_dir: str | None,
    workers: int | None,
) -> Path:
    """The folder that `write` filled, from the cache if neither the identity nor a watched file has changed."""

    def build(folder: Path, watch: Watch) -> None:
        logger.info("Preparing the data")
        with start_workers(workers) as pool:
            durable.write_json(folder / REPORT, write(folder, watch, pool))

    folder = cached(cache_dir, name, identity, build, has_report)
    logger.info("Prepared data is in %s", folder)
    report = read_report(folder)
    for split in filter(report.__contains__, SPLITS):
        log_summary(split, report[split])
    return folder
