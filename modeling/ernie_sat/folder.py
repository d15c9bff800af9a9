"""A model with its phones and statistics, as it is opened from `final/` or from upstream's files, and exported."""

import glob
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from modeling import exported
from modeling.carried_files import carry_files
from modeling.ernie_sat import paddle, phones, statistics
from modeling.ernie_sat.config import ErnieSatConfig, Features, Stack
from modeling.ernie_sat.model import PHONE_TABLES, TEXT_HEAD, ErnieSat
from modeling.ernie_sat.statistics import Statistics
from modeling.hift import files as hift_files
from modeling.hift.config import HiftConfig
from modeling.hift.generator import Hift
from modeling.model_source import find_model
from modeling.torch_files import write_state_dict
from trainyard.errors import UserError

FORMAT_VERSION = 1
MODEL_TYPE = "trainyard_ernie_sat"
_OWN_FILES = (exported.CONFIG, exported.WEIGHTS, phones.FILE_NAME, statistics.MEL_FILE, statistics.DURATIONS_FILE)
_VOCODER_FILES = (hift_files.WEIGHTS, hift_files.SETTINGS)
MODEL_FILES = (*_OWN_FILES, *_VOCODER_FILES, "*.yaml", *(f"*{suffix}" for suffix in paddle.SUFFIXES))


@dataclass
class ErnieSatFolder:
    """Everything but the weights, which are only read by `build_model`."""

    config: ErnieSatConfig
    phones: list[str]
    statistics: Statistics = field(default_factory=Statistics)
    weights_file: Path | None = None
    added_phones: int = 0
    """How many of the phones have no stored weights. They stand before the last one."""

    @classmethod
    def open(cls, name: str | Path) -> "ErnieSatFolder":
        """An earlier `final/`, upstream's snapshot, or the folder that holds one."""
        path = find_model(name, MODEL_FILES)
        folder = path if path.is_dir() else path.parent
        if path.is_dir() and exported.holds(path, MODEL_TYPE):
            config, weights_file = _read_config(folder), folder / exported.WEIGHTS
        else:
            weights_file = _only_snapshot(path)
            config = paddle.read_config(_upstream_config(folder))
        if not (folder / phones.FILE_NAME).is_file():
            raise UserError(f"--model: {folder} lacks {phones.FILE_NAME}")
        known = phones.read_phone_list(folder / phones.FILE_NAME)
        return cls(config, known, Statistics.load(folder, config.features.n_mels), weights_file)

    def add_phones(self, found: list[str]) -> list[str]:
        """Returns the new ones."""
        before, self.phones = self.phones, phones.extended(self.phones, found)
        self.added_phones += len(self.phones) - len(before)
        return self.phones[len(before) - 1 : -1]

    def build_model(self, weights: Mapping[str, torch.Tensor] | None = None) -> ErnieSat:
        model = ErnieSat(self.config, len(self.phones))
        if weights is not None:
            exported.load_weights(model, weights)
        elif path := self.weights_file:
            stored = paddle.read_weights(path) if path.name != exported.WEIGHTS else exported.read_weights(path)
            fresh = model.state_dict()
            for name in filter(lambda name: name in stored and name in fresh, PHONE_TABLES):
                added = fresh[name][len(self.phones) - 1 - self.added_phones : -1]
                if added.shape[1:] == stored[name].shape[1:]:
                    stored[name] = torch.cat([stored[name][:-1], added, stored[name][-1:]])
            exported.load_weights(model, stored, optional=TEXT_HEAD)
        return model

    def skeleton(self) -> ErnieSat:
        """The model without weights, on the meta device."""
        with torch.device("meta"):
            return ErnieSat(self.config, len(self.phones))

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        exported.write(folder, MODEL_TYPE, FORMAT_VERSION, asdict(self.config), weights)
        phones.write_phone_list(folder / phones.FILE_NAME, self.phones)
        self.statistics.save(folder)
        if self.vocoder_folder:
            carry_files(self.vocoder_folder, folder, _VOCODER_FILES)

    @property
    def vocoder_folder(self) -> Path | None:
        """The folder that the model was opened from, if train_vocoder.py has put a vocoder into it."""
        if self.weights_file and all(self.weights_file.with_name(name).is_file() for name in _VOCODER_FILES):
            return self.weights_file.parent
        return None

    def load_vocoder(self) -> Hift | None:
        folder = self.vocoder_folder
        config = folder and hift_files.read_settings(folder)
        return hift_files.load_vocoder(config, folder) if folder and config else None

    def export_with_vocoder(self, config: HiftConfig, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """`weights` are the vocoder's. The model's own files are copied as they are, also if they are upstream's."""
        assert self.weights_file is not None
        source = self.weights_file.parent
        is_upstreams = self.weights_file.name != exported.WEIGHTS
        upstreams = (self.weights_file.name, _upstream_config(source).name) if is_upstreams else ()
        carry_files(source, folder, (*_OWN_FILES, *map(glob.escape, upstreams)))
        write_state_dict(hift_files.generator_weights(weights), folder / hift_files.WEIGHTS)
        hift_files.write_settings(config, folder)


def is_ernie_sat(path: Path) -> bool:
    files = list(path.iterdir()) if path.is_dir() else [path]
    return exported.holds(path, MODEL_TYPE) or any(file.suffix in paddle.SUFFIXES for file in files)


def _read_config(folder: Path) -> ErnieSatConfig:
    stored = exported.read_config(folder, MODEL_TYPE, FORMAT_VERSION)
    with exported.explained_damage(folder):
        stacks = {name: stored[name] and Stack(**stored[name]) for name in ("encoder", "decoder")}
        return ErnieSatConfig(**{**stored, **stacks, "features": Features(**stored["features"])})


def _only_snapshot(path: Path) -> Path:
    found = [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.suffix in paddle.SUFFIXES]
    if len(found) > 1:
        raise UserError(f"--model: {path} holds {len(found)} snapshots. Name one, such as {found[-1]}")
    if not found:
        raise UserError(
            f"--model: {path} is neither the final/ of an ERNIE-SAT run nor upstream's .pdz or .pdparams."
            + exported.hint_at_final(path)
        )
    return found[0]


def _upstream_config(folder: Path) -> Path:
    found = [folder / "default.yaml"] if (folder / "default.yaml").is_file() else sorted(folder.glob("*.y*ml"))
    if len(found) != 1:
        raise UserError(f"--model: put the snapshot's config beside it, as {folder / 'default.yaml'}")
    return found[0]
