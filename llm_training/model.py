"""The language model of one run: checked, then loaded and tuned on each rank, and exported at the end."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from llm_training import tuners
from llm_training.data import TextData
from llm_training.loading import load, quiet_peft, take_buffers_from_main, with_adapter_merged
from llm_training.options import ADAPTERS, LanguageModelOptions
from llm_training.run_models import fetch_all_weights, frozen_fingerprints, models_of
from modeling.decoder_flops import DecoderFlops
from modeling.llm import export
from modeling.llm.adalora import Pruner, orthogonality_loss
from modeling.llm.blocks import find_blocks, switch_off_dropout
from modeling.llm.deferred import Reader, deferred_parameters, reader_of, settle
from modeling.llm.forward import Forward, plain_head, without_peft
from modeling.llm.source import ModelSource
from modeling.llm.template import ChatTemplate
from training.options import DTYPES
from training.run import Run
from training.task import Batch, Sums, Task, Weights
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_ANY_LENGTH = 10**9  # steps, for a tuner that is put on a skeleton before the length of the run is known


class TunedModel:
    """`forward`, and `cached_attention` for generating, are known once `build` has run."""

    def __init__(self, run: Run[Any], source: ModelSource, without_dropout: bool = False) -> None:
        options: LanguageModelOptions = run.options
        self._run, self._options, self._source = run, options, source
        self._stage = run.deepspeed.stage if run.deepspeed else None
        self._without_dropout = without_dropout
        self.is_sharded = self._stage == 3
        self._models = models_of(run)
        self._readers: dict[str, Reader] = {}  # of the parameters that rank 0 holds no values for, or that stay frozen
        self._fingerprints: dict[str, str] = {}
        self.cached_attention = "sdpa"
        self._pissa_start: Weights = {}
        self._model: Any = None
        self._flops: DecoderFlops | None = None
        self.forward = Forward()
        self.update_rule = tuners.update_rule(options)
        self.is_adapter = options.train_type in ADAPTERS
        kind = source.adapter_settings.get("peft_type", "").lower()
        is_same_kind = kind == options.train_type and source.holds_reward_head == source.gives_rewards
        self._continues_adapter = is_same_kind and kind != "adalora"  # whose pruned ranks are gone
        own_weight = source.setting("router_aux_loss_coef")
        weight = own_weight if options.router_aux_loss_coef is None else options.router_aux_loss_coef
        side_weights = {
            "router_loss": own_weight is not None and not source.gives_rewards and weight,
            "orthogonality_loss": options.train_type == "adalora"
            and not options.eval_only
            and options.adalora_orth_reg_weight,
        }
        self._side_weights = {name: weight for name, weight in side_weights.items() if weight}
        if options.router_aux_loss_coef and own_weight is None:
            raise UserError("--router_aux_loss_coef: this model has no loss that balances experts")
        tuners.check_device_and_stage(options, run.world.device, self._stage)
        if not options.eval_only:
            self._check_tuner()

    def _check_tuner(self) -> None:
        options, source = self._options, self._source
        if getattr(source.config, "quantization_config", None) and (
            not self.is_adapter or options.merge_lora or self._stage == 3
        ):
            raise UserError("--model is stored quantized, so it takes only an adapter: unmerged, and without ZeRO-3")
        if self._continues_adapter:
            stored = source.adapter_settings
            for name, key in {"lora_rank": "r", "lora_alpha": "lora_alpha", "use_dora": "use_dora"}.items():
                if not options.is_default(name) and getattr(options, name) != stored.get(key):
                    raise UserError(f"--model is an adapter with {key} {stored.get(key)}, which --{name} cannot change")
            logger.info("Training the adapter in --model further, with its own shape")
        elif source.adapter and self.is_adapter:
            if options.quant_bits:
                raise UserError("--model is another kind of adapter, which cannot be merged under --quant_bits")
            logger.info("The adapter in --model is merged before a new one is added, so final/ will be merged too")
            options.merge_lora = True
        with quiet_peft():
            skeleton = source.skeleton(torch.float32)
            for name, module in skeleton.named_modules():
                if self._stage and name.endswith(".experts") and isinstance(module, nn.ModuleList):
                    raise UserError("this model calls its experts one by one, which hangs ZeRO. Drop --deepspeed")
            if not self._continues_adapter:
                tuners.apply_tuner(skeleton, source, options, total_steps=_ANY_LENGTH)

    def build(self) -> nn.Module:
        run, options = self._run, self._options
        dtype = DTYPES["fp32" if options.train_type == "full" else options.precision or "fp32"]
        # bitsandbytes and its like quantize as they load onto a device, so each rank does that for itself.
        is_quantized = options.quant_bits or getattr(self._source.config, "quantization_config", None)
        dealt_out = self._models.loading == "deferred" and bool(self._stage) and not is_quantized
        model, self.forward, attention, self.cached_attention = load(
            run, self._source, dtype, self.is_sharded, quantized=True, dealt_out=dealt_out
        )
        self.forward.with_router_loss = "router_loss" in self._side_weights
        if self._models.loading == "skeleton":
            with quiet_peft():
                model = self._tune(model, _ANY_LENGTH)
            tuners.shrink_as_if_quantized(model, options)
            return model
        with run.watchdog.paused(), quiet_peft():
            torch.manual_seed(options.seed)  # the same start, whatever loading and probing drew
            model = self._model = self._tune(model, run.total_steps)
            run.world.on_main(lambda: None)  # wait for the slowest, without a timeout
        if dealt_out and not self.is_sharded:
            take_buffers_from_main(run, model)
        if self._without_dropout:
            switch_off_dropout(model, spare_adapter=not self._continues_adapter)
        base = without_peft(model)
        base.set_attn_implementation(attention)
        if not (self._source.gives_rewards or (self.forward.logit_shape and plain_head(model))):
            logger.info("The head is not a plain linear layer here, so it makes logits for every position")
        if options.gradient_checkpointing:
            if not base.supports_gradient_checkpointing:
                raise UserError(f"{type(base).__name__} does not support --gradient_checkpointing")
            base.gradient_checkpointing_enable({"use_reentrant": False})
        if options.use_liger_kernel and self._models.loading == "whole":  # otherwise `_build_all` is not done loading
            tuners.apply_liger(base)
        self.forward.compiled = run.compiles
        self._flops = _count_flops(base)
        return model

    def _build_all(self, build_model: Callable[[], nn.Module]) -> nn.Module:
        """Runs the script's `build_model`, which may attach other models, and notes how to read their weights."""
        with self._models.loaded_as("deferred"):
            model = build_model()
        if self._options.use_liger_kernel:
            tuners.apply_liger(without_peft(self._model))
        deferred = set(deferred_parameters(model))
        for name, parameter in model.named_parameters():
            is_exported_frozen = not (self.is_adapter or parameter.requires_grad or name.startswith("companions."))
            if parameter in deferred or (is_exported_frozen and self._run.world.is_main):
                self._readers[name] = reader_of(parameter)
        for parameter in deferred:
            settle(parameter, parameter.data)
        return model

    def _skeleton(self, build_model: Callable[[], nn.Module]) -> nn.Module:
        with self._models.loaded_as("skeleton"):
            return build_model().to("meta")

    def flops(self, batch: Batch) -> float:
        return self._flops(batch) if self._flops else 0.0

    def _tune(self, model: Any, total_steps: int) -> Any:
        options, source = self._options, self._source
        device = self._run.world.device
        if self._continues_adapter or options.eval_only:
            model = source.with_adapter(model, trainable=True, device=device)
            if not source.adapter and (options.quant_bits or self.is_adapter):
                # An engine wants something to optimise, but no gradient buffers for a model that is only evaluated.
                model.requires_grad_(False)
                min(model.parameters(), key=torch.numel).requires_grad_(True)
        else:
            model = with_adapter_merged(model, source, device)
            model = tuners.apply_tuner(model, source, options, total_steps, device)
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        for parameter in trainable.values():
            parameter.data = parameter.data.float()
        if options.init_weights.startswith("pissa") and self._run.world.is_main and not self._continues_adapter:
            factors = {name: value for name, value in trainable.items() if ".lora_A." in name or ".lora_B." in name}
            self._pissa_start = {
                name: value.data.to("cpu", copy=True) for name, value in factors.items() if not value.is_meta
            }
        if options.train_type == "adalora" and not options.eval_only:
            self.update_rule.prune = Pruner(model)
        return model

    def counts(self, batch: Batch, **counts: float) -> dict[str, float]:
        """The script's counts, with those of the loss terms that the model or the tuner brings."""
        side_counts = {"router_loss": len(batch["tokens"]), "orthogonality_loss": len(batch["lengths"])}
        return {**counts, **{name: side_counts[name] for name in self._side_weights}}

    def sums(self, model: Any, batch: Batch, router_loss: torch.Tensor, **sums: torch.Tensor) -> Sums:
        """Likewise for the sums."""
        if "router_loss" in self._side_weights:
            sums["router_loss"] = router_loss
        if "orthogonality_loss" in self._side_weights:
            sums["orthogonality_loss"] = orthogonality_loss(model) * len(batch["lengths"])
        return sums

    @property
    def has_side_losses(self) -> bool:
        return bool(self._side_weights)

    @property
    def _has_frozen_parts(self) -> bool:
        options = self._options
        return options.train_type != "full" or bool(options.freeze_parameters or options.freeze_parameters_ratio)

    def task(self, data: TextData, loss_weights: Mapping[str, float], **script_parts: Any) -> Task:
        options, gives_rewards = self._options, self._source.gives_rewards
        loader = "peft.AutoPeftModel" if self.is_adapter and not options.merge_lora else "transformers.AutoModel"
        kind, head = ("reward", "SequenceClassification") if gives_rewards else ("causal language", "CausalLM")
        arguments = ""
        if gives_rewards and loader.startswith("peft"):  # an adapter's config has no place for these
            arguments = f", num_labels=1, pad_token_id={self._source.setting('pad_token_id')}"
        build_model = script_parts.pop("build_model", self.build)
        fetch_all_weights(self._run)
        if not (options.prepare_only or options.eval_only):
            self._fingerprints = frozen_fingerprints(self._run, self._has_frozen_parts)
        return Task(
            train=data.train,
            eval=data.eval,
            data_report=data.report,
            build_model=partial(self._build_all, build_model),
            skeleton=partial(self._skeleton, build_model),
            stored_weight=lambda name: self._readers[name](),
            frozen_models=self._fingerprints,
            blocks=_blocks,
            flops=script_parts.pop("flops", self.flops),
            export=partial(self._export, template=data.template),
            loss_weights={**loss_weights, **self._side_weights},
            description=f"A {kind} model. Open it with `{loader}For{head}.from_pretrained(path{arguments})`.",
            update_rule=self.update_rule,
            exports_frozen=False,
            exports_lazily=True,
            export_settings={"merge_lora": options.merge_lora, "export_dtype": options.export_dtype},
            **script_parts,
        )

    def _export(self, weights: Mapping[str, torch.Tensor], folder: Path, template: ChatTemplate | None) -> None:
        options, source, model = self._options, self._source, self._model
        dtype = DTYPES[options.export_dtype or options.precision or "fp32"]
        with quiet_peft():
            if not self.is_adapter:
                export.save_model(model, weights, source, dtype, folder, frozen=self._readers)
            else:
                adapter = folder / "adapter" if options.merge_lora else folder
                export.save_adapter(model, weights, self._pissa_start, source.base_name, adapter, source.base_revision)
                if options.merge_lora:
                    on_earlier_adapter = bool(source.adapter) and not self._continues_adapter
                    export.save_merged(source, adapter, on_earlier_adapter, dtype, folder)
            export.save_tokenizer(model, source.tokenizer, template, folder)
        has_read_base_again = options.merge_lora if self.is_adapter else self._has_frozen_parts and self._stage
        if has_read_base_again and "model" in self._fingerprints and source.fingerprint != self._fingerprints["model"]:
            raise UserError(
                f"--model {options.model} has changed since the run started, and the export needs its frozen weights. "
                "Put the earlier files back, and run the same command again"
            )


def _blocks(model: Any) -> nn.ModuleList:
    return find_blocks(without_peft(model), "--torch_compile")[1]


def _count_flops(base: Any) -> DecoderFlops | None:
    try:
        _, blocks = find_blocks(base)
    except UserError:  # the model is no stack of blocks, so it logs no `mfu`
        return None
    head = base.get_output_embeddings() or nn.Identity()
    return DecoderFlops.of(blocks, head, base.config.get_text_config())
