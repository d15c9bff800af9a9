"""An example of a script with its own step and two optimizers: a GAN that learns a cloud of points.

accelerate launch examples/train_gan.py
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import softplus

from training.command_line import option
from training.loader import MicroBatch
from training.options import TrainingOptions
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task, Weights
from training.train import train
from training.trainer import Trainer

CENTRE = (2.0, -1.0)
NOISE_SIZE = 4


@dataclass
class Options(TrainingOptions):
    discriminator_updates: int = option(3, "Updates of the discriminator for each one of the generator", at_least=1)

    @classmethod
    def defaults_for(cls, given: Any) -> dict[str, Any]:
        return {"learning_rate": 3e-3, "adam_beta1": 0.5, "num_train_epochs": 40.0, "global_batch_size": 32}


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(NOISE_SIZE, 32), nn.Tanh(), nn.Linear(32, 2))
        self.discriminator = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))


def make_split(size: int, seed: int) -> Split:
    points = np.random.default_rng(seed).normal(CENTRE, 0.5, (size, 2))
    return Split([{"point": point} for point in points], lengths=np.ones(size, int), fingerprint=f"{size} {seed}")


def collate(rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> Batch:
    # Each row's noise comes from that row's own generator, so it is the same on every layout and after a resume.
    noise = [generator.normal(size=NOISE_SIZE) for generator in generators]
    return {
        "real": torch.tensor(np.stack([row["point"] for row in rows]), dtype=torch.float32),  # [rows, 2]
        "noise": torch.tensor(np.stack(noise), dtype=torch.float32),  # [rows, NOISE_SIZE]
        "counts": {"discriminator_loss": len(rows), "generator_loss": len(rows)},
    }


def discriminator_loss(model: Gan, batch: Batch) -> Sums:
    fake = model.generator(batch["noise"])
    losses = softplus(-model.discriminator(batch["real"])) + softplus(model.discriminator(fake))
    return {"discriminator_loss": losses.sum()}


def generator_loss(model: Gan, batch: Batch) -> Sums:
    fake = model.generator(batch["noise"])
    return {"generator_loss": softplus(-model.discriminator(fake)).sum()}


def both_losses(model: Gan, batch: Batch) -> Sums:
    return {**discriminator_loss(model, batch), **generator_loss(model, batch)}


def export(weights: Weights, folder: Path) -> None:
    save_file(weights, folder / "model.safetensors")


def main(run: Run[Options]) -> None:
    def step(trainer: Trainer, micro_batches: list[MicroBatch]) -> None:
        for _ in range(run.options.discriminator_updates):
            trainer.update(discriminator_loss, micro_batches, network="discriminator")
        trainer.update(generator_loss, micro_batches, network="generator")

    task = Task(
        train=make_split(256, seed=0),
        eval=make_split(64, seed=1),
        data_report={},
        collate=collate,
        build_model=Gan,
        networks=("generator", "discriminator"),
        step=step,
        compute_loss=both_losses,  # With a step of the script's own, only evaluation uses this.
        loss_weights={"discriminator_loss": 1.0, "generator_loss": 1.0},
        export=export,
        throughput_unit="samples",
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
