"""The models that a model needs: an adapter's base, what its run started from, and so on down."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from modeling.model_source import find_model
from trainyard import atomic_files, run_folder
from trainyard.errors import UserError
from trainyard.fingerprints import fingerprint_files
from trainyard.text_files import read_text

MODEL_FILES = (
    "model.safetensors*", "model-*.safetensors", "pytorch_model*", "adapter_model.*", "model.onnx*", "checkpoint.json",
    "config.json", "*_config.json", "tokenizer*", "vocab.*", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*", "llm.pt", "flow.pt", "flow.json", "hift.pt", "hift.json",
    "spk2info.pt", "codec.safetensors", "phone_id_map.txt", "*_stats.npy", "*.pdz", "*.pdparams",
)  # fmt: skip
"""The files that decide what a model computes."""
_OPTIONS_OF_MODELS = ("model", "sentence_encoder", "backbone_weights")  # and those that end so, such as ref_model


def model_files(path: Path) -> set[Path]:
    if path.is_file():
        return {path}
    return {file for pattern in MODEL_FILES for file in path.glob(pattern) if file.is_file()}


def needed_by(models: Iterable[str | Path], *, with_their_runs: bool) -> list[Path]:
    """These models and all that they need, as far as they are local, without links.

    A run's `final/` opens without the models of that run, but its checkpoints do not. `with_their_runs` adds those.
    """
    found: list[Path] = []
    waiting = list(models)
    while waiting:
        name = os.path.expanduser(waiting.pop())  # noqa: PTH111 (this one takes any text)
        if not os.path.exists(name) or Path(name).resolve() in found:  # noqa: PTH110
            continue
        path = Path(name).resolve()
        found.append(path)
        base = atomic_files.read_object(path / "adapter_config.json").get("base_model_name_or_path")
        if base and isinstance(base, str):
            waiting.append(base)
        if run_folder.is_checkpoint(path) or (with_their_runs and path.name == run_folder.FINAL):
            waiting += _models_of_run(path.parent)
    return found


def _models_of_run(run: Path) -> Iterator[str | Path]:
    yield run / run_folder.EXPORT_KIT
    config = {}
    with suppress(UserError, OSError, yaml.YAMLError, TypeError, ValueError):  # Whoever needs it names the damage.
        config = dict(yaml.safe_load(read_text(run / run_folder.CONFIG)))
    for option, value in config.items():
        if str(option).endswith(_OPTIONS_OF_MODELS):
            names = value if isinstance(value, list) else [value]
            yield from (name for name in names if name and isinstance(name, str))


def fingerprint_model(name: str) -> str:
    """Changes when the model does, or one that it needs. A hub model is known by its commit."""
    paths = needed_by([name], with_their_runs=False)
    if not paths:
        return find_model(name, ["*.json"]).name
    files = [file for path in paths for file in model_files(path)]
    return fingerprint_files(file for file in files if os.access(file, os.R_OK))


def check_spares_models(outputs: Iterable[Path], models: Iterable[str]) -> None:
    """Refuses output files that would replace a file of these models, or of one that they need."""
    files = {file.resolve() for path in needed_by(models, with_their_runs=True) for file in model_files(path)}
    for output in outputs:
        if output.resolve() in files:
            raise UserError(f"{output} is part of a model that is being read. Choose another --output")
