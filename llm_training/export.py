"""Writes a tuned language model into `final/`: as an adapter, merged with its base, or whole."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import torch

from llm_training.loading import quiet_peft
from llm_training.model import TunedModel
from modeling.llm.export import save_adapter, save_merged, save_model, save_tokenizer
from modeling.llm.template import ChatTemplate
from training.options import DTYPES
from training.task import Weights
from trainyard.errors import UserError


class ExportFields(TypedDict):
    """The fields of a `Task` that say how the model is exported."""

    export: Callable[[Weights, Path], None]
    description: str
    exports_frozen: bool
    exports_lazily: bool
    export_settings: dict[str, Any]


def export_fields(tuned: TunedModel, template: ChatTemplate | None) -> ExportFields:
    return ExportFields(
        export=partial(_export, tuned, template),
        description=_description(tuned),
        exports_frozen=False,  # They are read from the files of --model again.
        exports_lazily=True,
        export_settings={"merge_lora": tuned.merges_adapter, "export_dtype": tuned.options.export_dtype},
    )


def _export(
    tuned: TunedModel, template: ChatTemplate | None, weights: Mapping[str, torch.Tensor], folder: Path
) -> None:
    source = tuned.source
    dtype = DTYPES[tuned.options.export_dtype or tuned.options.precision or "fp32"]
    with quiet_peft():
        if tuned.is_adapter:
            adapter = folder / "adapter" if tuned.merges_adapter else folder
            save_adapter(tuned.model, weights, tuned.pissa_start, source.base_name, adapter, source.base_revision)
            if tuned.merges_adapter:
                save_merged(source, adapter, tuned.is_on_earlier_adapter, dtype, folder)
        else:
            save_model(tuned.model, weights, source, dtype, folder, frozen=tuned.readers)
        save_tokenizer(tuned.model, source.tokenizer, template, folder)
    _check_base_is_unchanged(tuned)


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


def _description(tuned: TunedModel) -> str:
    is_adapter = tuned.is_adapter and not tuned.merges_adapter
    loader = "peft.AutoPeftModel" if is_adapter else "transformers.AutoModel"
    if not tuned.source.gives_rewards:
        return f"A causal language model. Open it with `{loader}ForCausalLM.from_pretrained(path)`."
    arguments = "path"
    if is_adapter:  # An adapter's config has no place for these.
        arguments += f", num_labels=1, pad_token_id={tuned.source.setting('pad_token_id')}"
    return f"A reward model. Open it with `{loader}ForSequenceClassification.from_pretrained({arguments})`."
