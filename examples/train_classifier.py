"""An example of a new model: it sorts short texts into two classes. docs/add-a-model.md explains it.

accelerate launch examples/train_classifier.py --train_data examples/notices.jsonl
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import save_file
from torch import nn

from data_prep.cache import Watch
from data_prep.examples import Example, make_examples, write_splits
from data_prep.parallel import Workers
from data_prep.prepared import PreparedData
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import LeftOut
from data_prep.tables import Record, read_json
from training.options import TrainingOptions, option
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task, Weights
from training.train import train

SAMPLE = Path(__file__).with_name("notices.jsonl")
SCHEMA = pa.schema({"id": pa.string(), "text": pa.string(), "label": pa.int64()})


@dataclass
class Options(TrainingOptions):
    hidden_size: int = option(32, "Width of the model", at_least=1)

    @classmethod
    def defaults_for(cls, given: Any) -> dict[str, Any]:
        return {"learning_rate": 0.01, "num_train_epochs": 30.0, "global_batch_size": 8, "eval_ratio": 0.2}


def make_example(record: Record | LeftOut) -> Example | LeftOut:
    """Checks one line of the user's file. A `LeftOut` is reported with its file and line."""
    if isinstance(record, LeftOut):
        return record
    text = record.fields.get("text")
    label = record.fields.get("label")
    if not isinstance(text, str) or not text or label not in (0, 1):
        return LeftOut(record.place, 'a row needs a "text", and a "label" that is 0 or 1')
    row = {"id": record.place, "text": text, "label": int(label)}
    return Example(record.place, row, length=len(text.encode()), content=f"{label} {text}".encode())


def prepare(options: Options) -> Path:
    """Gives a folder in the cache. The work is done again only if the options or a watched file have changed."""
    sources = Sources.from_options(options, sample=lambda: SAMPLE)

    def write(folder: Path, watch: Watch, workers: Workers) -> Report:
        def read(path: Path) -> Iterator[Example | LeftOut]:
            watch(path)
            return make_examples(workers, SCHEMA, make_example, read_json(path))

        return write_splits(folder, SCHEMA, sources, read)

    return prepare_once("classifier", asdict(sources), write, options.cache_dir, options.preprocessing_num_workers)


class Classifier(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, hidden_size)
        self.convolution = nn.Conv1d(hidden_size, hidden_size, kernel_size=5, padding=2)
        self.head = nn.Linear(hidden_size, 2)

    def forward(self, tokens: torch.Tensor, is_text: torch.Tensor) -> torch.Tensor:
        """Takes [rows, bytes] twice, and gives [rows, 2]. The padding must not change a row's result."""
        embedded = self.embedding(tokens) * is_text[..., None]  # [rows, bytes, width]
        features = self.convolution(embedded.mT).relu() * is_text[:, None]  # [rows, width, bytes]
        return self.head(features.amax(2)).float()


def collate(rows: list[dict[str, Any]], _generators: list[np.random.Generator]) -> Batch:
    tokens = [torch.tensor(list(row["text"].encode())) for row in rows]
    return {
        "tokens": nn.utils.rnn.pad_sequence(tokens, batch_first=True),
        "is_text": nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
        "labels": torch.tensor([row["label"] for row in rows]),
        "counts": {"loss": len(rows), "accuracy": len(rows)},
    }


def compute_loss(model: Classifier, batch: Batch) -> Sums:
    logits = model(batch["tokens"], batch["is_text"])
    return {
        "loss": nn.functional.cross_entropy(logits, batch["labels"], reduction="sum"),
        "accuracy": (logits.argmax(1) == batch["labels"]).sum(),
    }


def export(weights: Weights, folder: Path) -> None:
    save_file(weights, folder / "model.safetensors")


def main(run: Run[Options]) -> None:
    options = run.options
    data = PreparedData.open(run.prepare(lambda: prepare(options)))
    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        collate=collate,
        build_model=lambda: Classifier(options.hidden_size),
        compute_loss=compute_loss,
        export=export,
        show_example=lambda row: {"text": row["text"], "labels": [row["label"]]},
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
