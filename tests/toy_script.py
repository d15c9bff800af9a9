"""A second model for the core: two loss terms with their own counts, dropout, running statistics, a frozen layer,
a parameter that nothing uses, and a step of its own."""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from training.command_line import option
from training.options import TrainingOptions
from training.run import run_script
from training.task import Split, Task
from training.train import train

LOSS_WEIGHTS = {"value_loss": 1.0, "class_loss": 0.5}


@dataclass
class Options(TrainingOptions):
    dropout: float = option(0.0, "Dropout")
    batch_norm: bool = option(False, "Keep running statistics")
    data_seed: int = option(0, "Stands for the content of the data", sets_course=False)

    @classmethod
    def defaults_for(cls, given):
        return {"learning_rate": 1e-2, "global_batch_size": 5, "logging_steps": 1, "report_to": []}


class Toy(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.norm = nn.BatchNorm1d(7) if batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Dropout(dropout), nn.Linear(33, 4))
        self.never_used = nn.Parameter(torch.ones(3, 3))

    def forward(self, points):
        return self.body(self.norm(self.frozen(points))).float()


def make_split(count, seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(2, 30, count)
    rows = [{"id": f"row{index}", "points": generator.normal(size=(length, 5))} for index, length in enumerate(lengths)]
    return Split(rows, lengths, f"{count}-{seed}")


def collate(rows, generators):
    points = torch.tensor(np.concatenate([row["points"] for row in rows]), dtype=torch.float32)
    draws = [generator.random(len(row["points"])) for row, generator in zip(rows, generators, strict=True)]
    masked = torch.from_numpy(np.concatenate(draws) < 0.3)
    counts = {"value_loss": len(points), "class_loss": int(masked.sum()), "accuracy": len(points)}
    return {"points": points, "masked": masked, "lengths": [len(row["points"]) for row in rows], "counts": counts}


def add_targets(model, batch):
    assert not torch.is_grad_enabled()
    return {**batch, "values": batch["points"].sum(1), "classes": batch["points"][:, :3].argmax(1)}


def compute_loss(model, batch):
    output = model(batch["points"])
    class_losses = nn.functional.cross_entropy(output[:, 1:], batch["classes"], reduction="none")
    return {
        "value_loss": (output[:, 0] - batch["values"]).square().sum(),
        "class_loss": (class_losses * batch["masked"]).sum(),
        "accuracy": (output[:, 1:].argmax(1) == batch["classes"]).sum(),
    }


def with_targets(trainer, micro_batches):
    return (trainer.map(add_targets, micro_batch) for micro_batch in micro_batches)


def step(trainer, micro_batches):
    trainer.update(trainer.task.compute_loss, list(with_targets(trainer, micro_batches)))


def assess(model, batch):
    sums = compute_loss(model, batch)
    return sums, [float(part[:, 0].mean()) for part in model(batch["points"]).split(batch["lengths"])]


def score(records):
    return {"ordered_sum": sum(rank * record for rank, record in enumerate(records, 1)), "records": len(records)}


def main(run):
    options = run.options
    task = Task(
        train=run.prepare(lambda: make_split(13, options.data_seed)),
        eval=make_split(7, 100),
        data_report={},
        collate=collate,
        build_model=lambda: Toy(options.dropout, options.batch_norm),
        compute_loss=compute_loss,
        export=lambda weights, folder: save_file(weights, folder / "model.safetensors"),
        loss_weights=LOSS_WEIGHTS,
        throughput_unit="samples",
        step=step,
        prepare_evaluation=with_targets,
        assess=assess,
        score=score,
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, "A toy")
