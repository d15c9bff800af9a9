"""Writes a tuned language model into `final/`: as an adapter, merged with its base, or whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import torch

from data_prep.llm.chat.template import ChatTemplate
from llm_training.loading import quiet_peft
from llm_training.model import TunedModel
from llm_training.model_writing import save_adapter, save_merged, save_model, save_tokenizer
from modeling.exported import write_weights
from modeling.llm.base_files import update_image_processor
from modeling.llm.deferred import Reader
from modeling.llm.source import ModelSource
from training.options import DTYPES
from training.task import Weights
from trainyard.errors import UserError

PISSA_START = "pissa_start.safetensors"


class ExportFields(TypedDict):
    """The fields of a `Task` that say how the model is exported."""

    export: Callable[[Weights, Path], None]
    export_kit: Callable[[Path], None]
    description: str
    exports_frozen: bool
    exports_lazily: bool
    export_settings: dict[str, Any]


@dataclass
class Exporter:
    """Writes the weights and their config, in a run or from one of its checkpoints."""

    model: Any
    """It lends its structure. Its own parameters may be sharded, or have no values."""
    source: ModelSource
    dtype: torch.dtype
    is_adapter: bool
    merges_adapter: bool
    is_on_earlier_adapter: bool
    frozen: Mapping[str, Reader]
    pissa_start: Mapping[str, torch.Tensor]

    def write(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        source = self.source
        with quiet_peft():
            if not self.is_adapter:
                save_model(self.model, weights, source, self.dtype, folder, self.frozen)
                return
            adapter = folder / "adapter" if self.merges_adapter else folder
            save_adapter(
                self.model, weights, self.pissa_start, source.base_name, adapter, source.base_revision, source.config
            )
            if self.merges_adapter:
                save_merged(source, adapter, self.is_on_earlier_adapter, self.dtype, folder)


def export_fields(tuned: TunedModel, template: ChatTemplate | None) -> ExportFields:
    return ExportFields(
        export=partial(_export, tuned, template),
        export_kit=partial(_write_kit, tuned, template),
        description=describe(tuned.source, tuned.is_adapter and not tuned.merges_adapter),
        exports_frozen=False,  # They are read from the files of --model again.
        exports_lazily=True,
        export_settings={"merge_lora": tuned.merges_adapter, "export_dtype": tuned.options.export_dtype},
    )


def _export(
    tuned: TunedModel, template: ChatTemplate | None, weights: Mapping[str, torch.Tensor], folder: Path
) -> None:
    exporter = Exporter(
        model=tuned.model,
        source=tuned.source,
        dtype=DTYPES[tuned.options.export_dtype or tuned.options.precision or "fp32"],
        is_adapter=tuned.is_adapter,
        merges_adapter=tuned.merges_adapter,
        is_on_earlier_adapter=tuned.is_on_earlier_adapter,
        frozen=tuned.readers,
        pissa_start=tuned.pissa_start,
    )
    exporter.write(weights, folder)
    _write_side_files(tuned, template, folder)
    _check_base_is_unchanged(tuned)


def _write_side_files(tuned: TunedModel, template: ChatTemplate | None, folder: Path) -> None:
    save_tokenizer(tuned.model, tuned.source.tokenizer, template, folder, tuned.source.base_files)
    settings = tuned.options.image_processor_settings
    if settings and tuned.source.sees_images:
        update_image_processor(folder, settings)


def _write_kit(tuned: TunedModel, template: ChatTemplate | None, folder: Path) -> None:
    _write_side_files(tuned, template, folder)
    if tuned.pissa_start:  # Another machine's decomposition would not give the same factors.
        write_weights(tuned.pissa_start, folder / PISSA_START)


def _check_base_is_unchanged(tuned: TunedModel) -> None:
    if tuned.is_adapter:
        has_read_base_again = tuned.merges_adapter
    else:
        has_read_base_again = tuned.has_frozen_parts and bool(tuned.zero_stage)
    fingerprint_at_start = tuned.fingerprints.get("model")
    if has_read_base_again and fingerprint_at_start and tuned.source.fingerprint != fingerprint_at_start:
        raise UserError(
            f"--model {tuned.options.model} has changed since the run started, and the export needs its frozen "
            "weights. Put the earlier files back, and run the same command again"
        )


def describe(source: ModelSource, is_adapter: bool) -> str:
    """For the model card."""
    usage = _usage(source, is_adapter)
    if not is_adapter or not Path(source.base_name or "").is_absolute():
        return usage
    return (
        f"{usage}\n\nIts base was a local folder, which is not part of this model. On another machine, get that base "
        "too, and put its path into `adapter_config.json` as `base_model_name_or_path`."
    )


def _usage(source: ModelSource, is_adapter: bool) -> str:
    if is_adapter and not source.gives_rewards and source.config.get_text_config() is not source.config:
        return (
            "An adapter for a language model. Open its base with `transformers.AutoModelForImageTextToText`, and then "
            "call `peft.PeftModel.from_pretrained(base, path)`."
        )
    if source.needs_vision_class:
        return "A vision-language model. Open it with `transformers.AutoModelForImageTextToText.from_pretrained(path)`."
    loader = "peft.AutoPeftModel" if is_adapter else "transformers.AutoModel"
    if not source.gives_rewards:
        return f"A causal language model. Open it with `{loader}ForCausalLM.from_pretrained(path)`."
    arguments = "path"
    if is_adapter:  # An adapter's config has no place for these.
        arguments += f", num_labels=1, pad_token_id={source.setting('pad_token_id')}"
    return f"A reward model. Open it with `{loader}ForSequenceClassification.from_pretrained({arguments})`."
