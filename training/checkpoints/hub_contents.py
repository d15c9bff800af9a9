"""Tells a repository's model from the other files in it, which an upload leaves alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from training.checkpoints.model_card import CARD

MANIFEST = "trainyard_upload.json"
FORMAT_VERSION = 1
CARD_BESIDE_THE_USERS = "model_card.md"

# Loaders find a model by these names, so one that is left over would be loaded with the new model, or in its place.
_WEIGHTS = re.compile(
    r"(adapter/)?adapter_(config\.json|model\.(safetensors|bin))"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(llm|flow|hift)\.pt"
)
# Without a manifest, only their names say that these belong to the model.
_COMPANIONS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|flow|hift)\.json"
    r"|\w*processor_config\.json|chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja"
    r"|merges\.txt|tokenizer\.model|codec\.safetensors|spk2info\.pt|cosyvoice\d\.yaml|sample\.wav"
)
_OF_A_CHECKPOINT = r"checkpoint\.json|[\w.]+-\d+\.safetensors"


@dataclass(frozen=True)
class Contents:
    names: frozenset[str]
    run_id: str | None
    """The run that uploaded last. None: there is no manifest, so the files are another tool's or an older release's."""
    listed: frozenset[str]
    """The files of that upload that are still there."""

    @classmethod
    def of(cls, names: frozenset[str], manifest: Mapping[str, Any]) -> "Contents":
        files = manifest.get("files")
        if manifest.get("format_version") != FORMAT_VERSION or not isinstance(files, list):
            return cls(names, None, frozenset())
        return cls(names, str(manifest.get("run_id")), names.intersection(map(str, files)))

    @staticmethod
    def manifest(run_id: str, files: Iterable[str]) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "run_id": run_id, "files": sorted(files)}

    def _matching(self, pattern: str | re.Pattern[str]) -> frozenset[str]:
        return frozenset(name for name in self.names if re.fullmatch(pattern, name))

    def holds_another_model(self, run_id: str, has_earlier_upload: bool) -> bool:
        weights = self._matching(_WEIGHTS)
        if self.run_id is None:
            return bool(weights) and not has_earlier_upload
        return bool(weights - self.listed) or (self.run_id != run_id and bool(self.listed))

    def model_files(self) -> frozenset[str]:
        weights = self._matching(_WEIGHTS)
        if self.run_id is None and weights:
            return weights | self._matching(_COMPANIONS)
        return weights | self.listed

    def checkpoint_files(self, subfolder: str) -> frozenset[str]:
        return self._matching(f"{re.escape(subfolder)}/({_OF_A_CHECKPOINT})")

    def name_for_card(self) -> str:
        """A README that came with the model is replaced with it. One that the user has written stays."""
        came_with_the_model = CARD in self.listed if self.run_id else bool(self.model_files())
        return CARD if came_with_the_model or CARD not in self.names else CARD_BESIDE_THE_USERS
