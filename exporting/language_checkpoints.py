"""Exports a language model from a checkpoint. The model is put together again from the run's options."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data_prep.llm.chat.template import ChatTemplate, read_system
from exporting.mean import Weights
from exporting.request import Request
from exporting.stored_run import StoredRun
from llm_training.export import PISSA_START, Exporter, describe
from llm_training.loading import quiet_peft, stretched, with_adapter_merged
from llm_training.model import continues_adapter
from llm_training.model_writing import copy_tokenizer, save_tokenizer
from llm_training.options import ADAPTERS, LanguageModelOptions
from llm_training.run_models import REVISIONS
from llm_training.tuning import apply_tuner, has_frozen_parts
from modeling.exported import read_weights
from modeling.llm.adalora import ADAPTER
from modeling.llm.adapters import untie_head
from modeling.llm.deferred import CPU, reader_of
from modeling.llm.source import ModelSource
from modeling.own_random import OwnRandomNumbers
from training.checkpoints.resume import RunSpec
from training.command_line import fields_of
from training.options import DTYPES
from trainyard import atomic_files
from trainyard.errors import UserError
from trainyard.run_folder import DATA_REPORT


def export_language_model(run: StoredRun, spec: RunSpec, weights: Weights, request: Request, folder: Path) -> str:
    """Returns the description for the model card."""
    known = fields_of(LanguageModelOptions)
    options = LanguageModelOptions(**{name: value for name, value in run.config.items() if name in known})
    source = _open_source(run, options, request.trust_remote_code)
    is_adapter = options.train_type in ADAPTERS
    is_on_earlier_adapter = bool(source.adapter) and not continues_adapter(options, source)
    fits_no_base = is_on_earlier_adapter or bool(options.rope_scaling)
    if not is_adapter:
        request.refuse_merging(run.path)
    elif fits_no_base and request.merge_lora is False:
        raise UserError("this adapter was trained on a merged one or with --rope_scaling, so it must be merged too")
    wants_merge = options.merge_lora if request.merge_lora is None else request.merge_lora
    merges = is_adapter and (wants_merge or fits_no_base)
    if request.dtype and is_adapter and not merges:
        raise UserError("an adapter is kept in fp32, so --dtype needs --merge_lora true")

    trained_on = spec.frozen_models.get("model")
    reads_base = merges or (not is_adapter and has_frozen_parts(source, options))
    if reads_base and trained_on and source.fingerprint != trained_on:
        raise UserError(f"{options.model} has changed since the run, and the export needs its frozen weights")

    with quiet_peft():
        model = _adapter_skeleton(source, options, spec) if is_adapter else _whole_model(source, options, weights)
    exporter = Exporter(
        model=model,
        source=source,
        dtype=DTYPES[request.dtype or options.export_dtype or options.precision or "fp32"],
        is_adapter=is_adapter,
        merges_adapter=merges,
        is_on_earlier_adapter=is_on_earlier_adapter,
        frozen={name: reader_of(value) for name, value in model.named_parameters() if not value.requires_grad},
        pissa_start=_pissa_start(run, options, source),
    )
    missing = [name for name, value in model.named_parameters() if value.requires_grad and name not in weights]
    if missing:
        raise UserError(f"the checkpoint lacks {missing[0]}, so it does not fit the config.yaml in {run.path}")
    exporter.write(weights, folder)
    if run.kit:
        copy_tokenizer(run.kit, folder)
    else:
        has_conversations = atomic_files.read_object(run.path / DATA_REPORT).get("has_conversations", True)
        template = ChatTemplate(source.tokenizer, options.template, read_system(options.system), version=1)
        save_tokenizer(model, source.tokenizer, template if has_conversations else None, folder, source.base_files)
    return describe(source, is_adapter and not merges)


def _open_source(run: StoredRun, options: LanguageModelOptions, trust_remote_code: bool) -> ModelSource:
    """The run's own --trust_remote_code does not count, since the run may be somebody else's."""
    if options.model:
        pinned = run.record.get(REVISIONS, {}).get("model")
        try:
            source = ModelSource.open(options.model, trust_remote_code, pinned)
        except UserError as error:
            cause = str(error).removeprefix("--model: ")
            raise UserError(f"the export needs the model that {run.path} started from: {cause}") from None
        if options.from_scratch:
            source = replace(source, base_name=None, adapter=None, generation_config=None)
    else:
        assert options.hidden_size and options.num_hidden_layers and options.num_attention_heads
        source = ModelSource.new(options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    source = stretched(source, options)
    source.sees_images = atomic_files.read_object(run.path / DATA_REPORT).get("has_images", False)
    return source.as_reward_model() if run.config.get("method") == "rm" else source


def _adapter_skeleton(source: ModelSource, options: LanguageModelOptions, spec: RunSpec) -> Any:
    """Writing an adapter takes no weights of its base."""
    skeleton = source.skeleton(torch.float32)
    if continues_adapter(options, source):
        return source.with_adapter(skeleton, trainable=True)
    model = apply_tuner(skeleton, source, options, spec.total_steps)
    if options.train_type == "lora":  # On a skeleton, the tuner has chosen the plainest start.
        start = {"true": True, "false": False}.get(options.init_weights, options.init_weights)
        model.peft_config[ADAPTER].init_lora_weights = start
    return model


def _whole_model(source: ModelSource, options: LanguageModelOptions, weights: Weights) -> Any:
    dtype = torch.float32 if options.train_type == "full" else DTYPES[options.precision or "fp32"]
    if not has_frozen_parts(source, options):
        model = source.skeleton(dtype)
        names = [name for name, _ in model.named_parameters(remove_duplicate=False) if name in weights]
        if len(names) > len(list(model.parameters())):  # The run found a head of its own in the base's files.
            untie_head(model)
        return model
    with OwnRandomNumbers(options.seed):  # The frozen parts of a new model are those that the run drew.
        model = source.deferred_base(dtype) if source.can_defer else source.load_base(dtype, CPU)
        return apply_tuner(with_adapter_merged(model, source), source, options, total_steps=0)


def _pissa_start(run: StoredRun, options: LanguageModelOptions, source: ModelSource) -> Weights:
    if not options.init_weights.startswith("pissa") or continues_adapter(options, source):
        return {}
    if run.kit is None or not (run.kit / PISSA_START).is_file():
        raise UserError(f"{run.path} did not keep the factors that PiSSA started from, so only its final/ can be used")
    return read_weights(run.kit / PISSA_START)
