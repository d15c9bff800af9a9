"""Entity F1 of recipes/graphdoc/small.yaml on every fifth FUNSD form, with and without pre-training on the others.

python benchmarks/graphdoc_funsd.py --data funsd/training_data
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import train_for_benchmark
from training.command_line import option, run_command
from trainyard.errors import UserError

PRETRAINING = {"task": "pretrain", "lcl_weight": 0.2, "mlm_probability": 0.25, "num_train_epochs": 60}


@dataclass
class Options:
    data: str = option("", "FUNSD's training_data, with images/ and annotations/", is_path=True)
    output_dir: str = option("outputs/graphdoc_funsd", "Must be new, for the time to mean anything")
    seed: int = option(42, "Of the trainings; the split is fixed")


def link_splits(forms: list[Path], folder: Path) -> None:
    for index, form in enumerate(forms):
        split = folder / ("eval" if index % 5 == 0 else "train")
        split.mkdir(parents=True, exist_ok=True)
        for file in (form, form.parents[1] / "images" / f"{form.stem}.png"):
            (split / file.name).symlink_to(file)


def main(options: Options) -> None:
    forms, folder = sorted(Path(options.data).glob("annotations/*.json")), Path(options.output_dir)
    if not forms or folder.exists():
        raise UserError("give --data, FUNSD's training_data, and an --output_dir that is new")
    link_splits(forms, folder)
    own = {"train_data": folder / "train", "seed": options.seed}

    def report(name: str, recipe: str, **flags: object) -> None:
        last = train_for_benchmark(
            "train_graphdoc", recipe, folder / name, {**own, "eval_data": folder / "eval", **flags}
        )
        print("  " + ", ".join(f"{key[5:]} {value:.3f}" for key, value in last.items() if key.startswith("eval_f1")))

    report("from_scratch", "graphdoc/small")
    train_for_benchmark("train_graphdoc", "graphdoc/small", folder / "pretraining", {**own, **PRETRAINING})
    report("fine_tuning", "graphdoc/finetune", model=folder / "pretraining/final")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
