"""The language model of one run: it is checked first, and later loaded and tuned on each rank."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from torch import nn

from data_prep.llm.collator import collate, sides
from data_prep.llm.image_processor import ImageProcessor
from llm_training import tuning
from llm_training.data import TextData
from llm_training.loading import load, quiet_peft, take_buffers_from_main, with_adapter_merged
from llm_training.options import ADAPTERS, LanguageModelOptions
from llm_training.run_models import fetch_all_weights, frozen_fingerprints, models_of
from llm_training.tuners.adalora import AdaLoraStep
from modeling.decoder_flops import DecoderFlops
from modeling.llm.adalora import orthogonality_loss
from modeling.llm.blocks import find_blocks, switch_off_dropout
from modeling.llm.deferred import Reader, deferred_parameters, reader_of, settle
from modeling.llm.forward import Forward, plain_head, prefixes_worth_sharing, without_peft
from modeling.llm.source import ModelSource
from modeling.llm.vision import set_attention
from training.options import DTYPES
from training.run import Run
from training.task import Batch, Split, Sums, UpdateRule, Weights
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_ANY_LENGTH = 10**9  # This many steps stand in for the run's length while a tuner is tried on a skeleton.
_ROWS_TO_COMPARE = 8


class BuildingFields(TypedDict):
    """The fields of a `Task` that say how the model is built and updated."""

    build_model: Callable[[], nn.Module]
    skeleton: Callable[[], nn.Module]
    stored_weight: Callable[[str], torch.Tensor]
    frozen_models: Mapping[str, str]
    blocks: Callable[[Any], nn.ModuleList]
    pads_rows: Callable[[], bool]
    update_rule: UpdateRule


class TunedModel:
    """Making one checks the options against the model's architecture, without loading any weights."""

    def __init__(self, run: Run[Any], source: ModelSource, without_dropout: bool = False) -> None:
        options: LanguageModelOptions = run.options
        self.options = options
        self.source = source
        self.zero_stage = run.deepspeed.stage if run.deepspeed else None
        self.is_sharded = self.zero_stage == 3
        self.is_adapter = options.train_type in ADAPTERS
        self.continues_adapter = continues_adapter(options, source)
        self.side_loss_weights = _side_loss_weights(options, source)
        """The loss terms that the model or the tuner brings, beside those of the script."""
        self._run = run
        self._uses_liger = options.use_liger_kernel and options.fast_paths
        self._without_dropout = without_dropout
        self._models = models_of(run)
        self._adalora = AdaLoraStep() if options.train_type == "adalora" else None
        self.update_rule = tuning.update_rule(options)
        if self._adalora:
            self.update_rule.apply_gradients = self._adalora.apply_gradients

        # `building_fields` sets these three.
        self._images: ImageProcessor | None = None
        self.fingerprints: dict[str, str] = {}
        self._shares_prefixes: bool | None = None

        # Building the model sets these.
        self.model: Any = None
        self.forward = Forward()
        self.cached_attention = "sdpa"
        """The attention with which the model can generate."""
        self.readers: dict[str, Reader] = {}
        """They read the parameters that rank 0 holds no values for, and those that stay frozen."""
        self.pissa_start: Weights = {}
        self._flops: DecoderFlops | None = None

        tuning.check_device_and_stage(options, run.world.device, self.zero_stage)
        if not options.eval_only:
            self._check_stored_model()
            self._try_tuner_on_skeleton()

    @property
    def is_on_earlier_adapter(self) -> bool:
        """Whether the adapter in `--model` is merged into its base before training."""
        return bool(self.source.adapter) and not self.continues_adapter

    @property
    def merges_adapter(self) -> bool:
        """An adapter on a merged one, or on stretched positions, fits no published base, and is merged in any case."""
        fits_no_base = self.is_on_earlier_adapter or bool(self.options.rope_scaling)
        return self.options.merge_lora or (self.is_adapter and fits_no_base)

    @property
    def has_frozen_parts(self) -> bool:
        return tuning.has_frozen_parts(self.source, self.options)

    @property
    def has_side_losses(self) -> bool:
        return bool(self.side_loss_weights)

    def collate(self, rows: Sequence[dict[str, Any]]) -> Batch:
        """All ranks must run the vision tower in every batch if it has gradients to sum, or weights to gather."""
        trains_vision = not (self.options.freeze_vit and self.options.freeze_aligner)
        return collate(rows, self._images, needs_an_image=bool(self._images) and (self.is_sharded or trains_vision))

    def side_counts(self, batch: Batch) -> dict[str, float]:
        counts = {"router_loss": len(batch["tokens"]), "orthogonality_loss": len(batch["lengths"])}
        return {name: counts[name] for name in self.side_loss_weights}

    def side_losses(self, model: Any, batch: Batch, router_loss: torch.Tensor) -> Sums:
        """The experts' balance loss and AdaLoRA's orthogonality loss, for the runs that have them."""
        sums = {}
        if "router_loss" in self.side_loss_weights:
            sums["router_loss"] = router_loss
        if "orthogonality_loss" in self.side_loss_weights:
            sums["orthogonality_loss"] = orthogonality_loss(model) * len(batch["lengths"])
        return sums

    def flops(self, batch: Batch) -> float:
        return self._flops(batch) if self._flops else 0.0

    def building_fields(
        self, data: TextData, build_model: Callable[[], nn.Module] | None = None, copies: int = 1
    ) -> BuildingFields:
        """Call this once the script has opened all its models, since it downloads their weights.

        A script's own `build_model` calls `build`, and may attach other models to the result. `copies` says how often
        each row stands in a batch.
        """
        build_model = build_model or self.build
        self._images = data.images
        if data.images:
            self._models.image_batch = partial(_batch_to_probe, data.images)
        fetch_all_weights(self._run)
        if not (self.options.prepare_only or self.options.eval_only):
            self.fingerprints = frozen_fingerprints(self._run, self.has_frozen_parts)
        split = data.train or data.eval
        if split:
            self._shares_prefixes = not data.images and _have_common_prefixes(split, copies)
        return BuildingFields(
            build_model=partial(self._build_with_deferred_weights, build_model),
            skeleton=partial(self._build_skeleton, build_model),
            stored_weight=lambda name: self.readers[name](),
            frozen_models=self.fingerprints,
            blocks=_blocks,
            pads_rows=self._pads_rows,
            update_rule=self.update_rule,
        )

    def _pads_rows(self) -> bool:
        """Groups of like length hardly pad. With images, or under ZeRO-3, a micro-batch is a single group."""
        return self.forward.attention == "padded" and (self._images is not None or self.is_sharded)

    def _check_stored_model(self) -> None:
        options = self.options
        if _is_stored_quantized(self.source) and (not self.is_adapter or options.merge_lora or self.is_sharded):
            raise UserError("--model is stored quantized, so it takes only an adapter: unmerged, and without ZeRO-3")
        if self.continues_adapter:
            stored = self.source.adapter_settings
            for name, key in {"lora_rank": "r", "lora_alpha": "lora_alpha", "use_dora": "use_dora"}.items():
                if not options.is_default(name) and getattr(options, name) != stored.get(key):
                    raise UserError(f"--model is an adapter with {key} {stored.get(key)}, which --{name} cannot change")
            logger.info("Training the adapter in --model further, with its own shape")
        elif self.source.adapter and self.is_adapter:
            if options.quant_bits:
                raise UserError("--model is another kind of adapter, which cannot be merged under --quant_bits")
            logger.info("The adapter in --model is merged before a new one is added, so final/ will be merged too")

    def _try_tuner_on_skeleton(self) -> None:
        with quiet_peft():
            skeleton = self.source.skeleton(torch.float32)
            for name, module in skeleton.named_modules():
                if self.zero_stage and name.endswith(".experts") and isinstance(module, nn.ModuleList):
                    raise UserError("this model calls its experts one by one, which hangs ZeRO. Drop --deepspeed")
            if not self.continues_adapter:
                tuning.apply_tuner(skeleton, self.source, self.options, total_steps=_ANY_LENGTH)

    def build(self) -> nn.Module:
        run = self._run
        options = self.options
        # Weights that train are kept in fp32. A frozen base needs only the run's precision.
        dtype = torch.float32 if options.train_type == "full" else DTYPES[options.precision or "fp32"]
        # bitsandbytes and its like quantize as they load onto a device, so each rank does that for itself.
        is_quantized = bool(options.quant_bits) or _is_stored_quantized(self.source)
        broadcast_from_main = self._models.loading == "deferred" and bool(self.zero_stage) and not is_quantized
        model, self.forward, attention, self.cached_attention = load(
            run, self.source, dtype, self.is_sharded, quantized=True, broadcast_from_main=broadcast_from_main
        )
        self.forward.with_router_loss = "router_loss" in self.side_loss_weights
        if self._models.loading == "skeleton":
            with quiet_peft():
                model = self._tune(model, _ANY_LENGTH)
            tuning.shrink_as_if_quantized(model, options)
            return model

        with run.watchdog.paused(), quiet_peft():
            torch.manual_seed(options.seed)  # The adapter starts the same, whatever loading and probing drew.
            self.model = self._tune(model, run.total_steps)
            run.world.wait_for_main()
        if broadcast_from_main and not self.is_sharded:
            take_buffers_from_main(run, self.model)
        self._set_up_for_training(attention)
        return self.model

    def _tune(self, model: Any, total_steps: int) -> Any:
        options = self.options
        device = self._run.world.device
        if self.continues_adapter or options.eval_only:
            model = self.source.with_adapter(model, trainable=True, device=device)
            if not self.source.adapter and (options.quant_bits or self.is_adapter):
                # An engine wants something to optimise, but no gradient buffers for a model that is only evaluated.
                model.requires_grad_(False)
                min(model.parameters(), key=torch.numel).requires_grad_(True)
        else:
            model = with_adapter_merged(model, self.source, device)
            model = tuning.apply_tuner(model, self.source, options, total_steps, device)

        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        for parameter in trainable.values():
            parameter.data = parameter.data.float()
        if options.init_weights.startswith("pissa") and self._run.world.is_main and not self.continues_adapter:
            self.pissa_start = _copy_lora_factors(trainable)
        if self._adalora and not options.eval_only:
            self._adalora.attach(model)
        return model

    def _set_up_for_training(self, attention: str) -> None:
        options = self.options
        base = without_peft(self.model)
        set_attention(base, attention)
        if self._without_dropout:
            switch_off_dropout(self.model, spare_adapter=not self.continues_adapter)
        has_plain_head = self.forward.logit_shape and plain_head(self.model)
        if not has_plain_head and not self.source.gives_rewards:
            logger.info("The head is not a plain linear layer here, so it makes logits for every position")
        if options.gradient_checkpointing:
            if not base.supports_gradient_checkpointing:
                raise UserError(f"{type(base).__name__} does not support --gradient_checkpointing")
            base.gradient_checkpointing_enable({"use_reentrant": False})
        # With deferred weights, Liger has to wait until the script has built its other models too.
        if self._uses_liger and self._models.loading == "whole":
            tuning.apply_liger(base)
        if self._run.compiles:
            self.forward.compiled = True
            self.forward.shares_prefixes = self._shares_prefixes
        self._flops = _count_flops(base)

    def _build_with_deferred_weights(self, build_model: Callable[[], nn.Module]) -> nn.Module:
        """Leaves large weights in their files where the engine can read them one by one, and notes how to read them."""
        with self._models.loaded_as("deferred"):
            model = build_model()
        if self._uses_liger:
            tuning.apply_liger(without_peft(self.model))
        deferred = set(deferred_parameters(model))
        for name, parameter in model.named_parameters():
            is_frozen_in_policy = not parameter.requires_grad and not name.startswith("companions.")
            export_reads_it = is_frozen_in_policy and not self.is_adapter and self._run.world.is_main
            if parameter in deferred or export_reads_it:
                self.readers[name] = reader_of(parameter)
        for parameter in deferred:
            settle(parameter, parameter.data)
        return model

    def _build_skeleton(self, build_model: Callable[[], nn.Module]) -> nn.Module:
        with self._models.loaded_as("skeleton"):
            return build_model().to("meta")


def continues_adapter(options: LanguageModelOptions, source: ModelSource) -> bool:
    kind = source.adapter_settings.get("peft_type", "").lower()
    if kind == "adalora":  # Its pruned ranks are gone.
        return False
    return kind == options.train_type and source.holds_reward_head == source.gives_rewards


def _side_loss_weights(options: LanguageModelOptions, source: ModelSource) -> dict[str, float]:
    weights = {}
    stored_router_weight = source.setting("router_aux_loss_coef")
    if stored_router_weight is None:
        if options.router_aux_loss_coef:
            raise UserError("--router_aux_loss_coef: this model has no loss that balances experts")
    elif not source.gives_rewards:
        given = options.router_aux_loss_coef
        weights["router_loss"] = stored_router_weight if given is None else given
    if options.train_type == "adalora" and not options.eval_only:
        weights["orthogonality_loss"] = options.adalora_orth_reg_weight
    return {name: weight for name, weight in weights.items() if weight}


def _is_stored_quantized(source: ModelSource) -> bool:
    return bool(getattr(source.config, "quantization_config", None))


def _copy_lora_factors(parameters: Mapping[str, nn.Parameter]) -> Weights:
    factors = {}
    for name, parameter in parameters.items():
        is_factor = ".lora_A." in name or ".lora_B." in name
        if is_factor and not parameter.is_meta:
            factors[name] = parameter.data.to("cpu", copy=True)
    return factors


def _have_common_prefixes(split: Split, copies: int) -> bool:
    """Compiled blocks must share prefixes in every batch or in none, so a few rows from all over the data decide."""
    if copies > 1:
        return True
    positions = np.unique(np.linspace(0, len(split.lengths) - 1, _ROWS_TO_COMPARE).astype(int))
    rows = [np.asarray(side["tokens"]) for position in positions for side in sides(split.rows[int(position)])]
    return prefixes_worth_sharing(rows) is not None


def _batch_to_probe(images: ImageProcessor) -> Batch:
    """A row with an image, and a shorter one without. All their tokens are scored."""
    images = images.without_tiles()
    tokens, image = images.probe_row()
    rows: list[dict[str, Any]] = [{"tokens": tokens, "images": [image]}, {"tokens": tokens[-3:]}]
    return collate([{**row, "trained": [1, len(row["tokens"])]} for row in rows], images)


def _blocks(model: Any) -> nn.ModuleList:
    _, blocks = find_blocks(without_peft(model), "--torch_compile")
    return blocks


def _count_flops(base: Any) -> DecoderFlops | None:
    try:
        _, blocks = find_blocks(base)
    except UserError:  # The model is no stack of blocks, so it logs no `mfu`.
        return None
    head = base.get_output_embeddings() or nn.Identity()
    return DecoderFlops.of(blocks, head, base.config.get_text_config())
