"""The language model of one run: checked, then loaded and tuned on each rank, and exported at the end."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeling.llm import export
from modeling.llm.adalora import Pruner
from modeling.llm.forward import Forward, plain_head
from modeling.llm.probe import choose_forward
from modeling.llm.source import ModelSource
from modeling.llm.template import ChatTemplate
from scripts.llm import tuners
from scripts.llm.options import ADAPTERS, LanguageModelOptions
from training.options import DTYPES
from training.run import Run
from training.task import Weights
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_CPU = torch.device("cpu")


def open_source(run: Run[Any]) -> ModelSource:
    options = run.options
    if not options.model:
        return ModelSource.new(options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    if run.world.size > 1:
        run.prepare(lambda: bool(ModelSource.open(options.model, options.trust_remote_code)))  # one download for all
    source = ModelSource.open(options.model, options.trust_remote_code)
    return replace(source, base_name=None, adapter=None) if options.from_scratch else source


class TunedModel:
    """`forward` is known once `build` has run."""

    def __init__(self, run: Run[Any], source: ModelSource) -> None:
        options: LanguageModelOptions = run.options
        self._run, self._options, self._source = run, options, source
        self._stage = run.deepspeed.stage if run.deepspeed else None
        self._pissa_start: Weights = {}
        self._model: Any = None
        self.forward = Forward()
        self.update_rule = tuners.update_rule(options)
        self.is_adapter = options.train_type in ADAPTERS
        kind = source.adapter_settings.get("peft_type", "").lower()
        self._continues_adapter = kind == options.train_type != "adalora"  # whose pruned ranks are gone
        own_weight = source.setting("router_aux_loss_coef")
        weight = own_weight if options.router_aux_loss_coef is None else options.router_aux_loss_coef
        self.router_loss_weight = weight if own_weight is not None else 0.0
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
        elif source.adapter and self.is_adapter and (not options.merge_lora or options.quant_bits):
            raise UserError(
                f"--model is an adapter ({source.adapter_settings['peft_type']}), which is merged before a new one is "
                "added. That needs --merge_lora true, and no --quant_bits"
            )
        with _quiet():
            skeleton = source.skeleton(torch.float32)
            for name, module in skeleton.named_modules():
                if self._stage and name.endswith(".experts") and isinstance(module, nn.ModuleList):
                    raise UserError("this model calls its experts one by one, which hangs ZeRO. Drop --deepspeed")
            if not self._continues_adapter:
                tuners.apply_tuner(skeleton, source, options, total_steps=10**9)

    def build(self) -> nn.Module:
        """Under ZeRO-3, only rank 0 reads the weights, on the CPU. The engine deals them out."""
        run, options, source = self._run, self._options, self._source
        if source.base_name:
            run.on_main(source.fetch_weights)
        with run.watchdog.paused(), _quiet():
            model = self._load_base()
            self.forward, attention = run.world.on_main(lambda: choose_forward(model, options.attn_impl))
            torch.manual_seed(options.seed)  # the same start, whatever loading and probing drew
            model = self._model = self._tune(model)
            base = model.get_base_model() if hasattr(model, "peft_config") else model
            base.set_attn_implementation(attention)
            run.world.on_main(lambda: None)  # wait for the slowest, without a timeout
        self.forward.with_router_loss = bool(self.router_loss_weight)
        if self._stage == 3 and self.forward.most_padding == 0:
            raise UserError("this model can be neither packed nor padded, which rules out ZeRO-3. Use zero2")
        if self._stage == 3:
            self.forward.most_padding = 1  # all ranks must call the model equally often
        if not (self.forward.logit_shape and plain_head(model)):
            logger.info("The head is not a plain linear layer here, so it makes logits for every position")
        if options.gradient_checkpointing:
            if not base.supports_gradient_checkpointing:
                raise UserError(f"{type(base).__name__} does not support --gradient_checkpointing")
            base.gradient_checkpointing_enable({"use_reentrant": False})
        if options.use_liger_kernel:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(base, cross_entropy=False, fused_linear_cross_entropy=False)
        return model

    def _load_base(self) -> Any:
        options, world = self._options, self._run.world
        dtype = DTYPES["fp32" if options.train_type == "full" else options.precision or "fp32"]
        if self._stage == 3 and not world.is_main:
            return self._source.skeleton(dtype)
        on_cpu = self._stage == 3 or self._source.base_name is None
        return self._source.load_base(dtype, _CPU if on_cpu else world.device, tuners.quantization(options))

    def _tune(self, model: Any) -> Any:
        options, source = self._options, self._source
        if self._continues_adapter or options.eval_only:
            model = source.with_adapter(model, trainable=True)
            if not source.adapter and (options.quant_bits or self.is_adapter):
                # An engine wants something to optimise, but no gradient buffers for a model that is only evaluated.
                model.requires_grad_(False)
                min(model.parameters(), key=torch.numel).requires_grad_(True)
        else:
            if source.adapter and model.device.type != "meta":
                model = export.merged(source.with_adapter(model))
            model = tuners.apply_tuner(model, source, options, self._run.total_steps)
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        for parameter in trainable.values():
            parameter.data = parameter.data.float()
        if options.init_weights.startswith("pissa") and self._run.world.is_main and not self._continues_adapter:
            factors = [name for name in trainable if ".lora_A." in name or ".lora_B." in name]
            self._pissa_start = {name: trainable[name].detach().to(_CPU, copy=True) for name in factors}
        if options.train_type == "adalora" and not options.eval_only:
            self.update_rule.prune = Pruner(model)
        return model

    def export(self, weights: Weights, folder: Path, template: ChatTemplate | None) -> None:
        options, source, model = self._options, self._source, self._model
        dtype = DTYPES[options.export_dtype or options.precision or "fp32"]
        with _quiet():
            if not self.is_adapter:
                export.save_model(model, weights, source, dtype, folder)
            else:
                adapter = folder / "adapter" if options.merge_lora else folder
                export.save_adapter(model, weights, self._pissa_start, source.base_name, adapter)
                if options.merge_lora:
                    export.save_merged(
                        source, adapter, not self._continues_adapter and bool(source.adapter), dtype, folder
                    )
            export.save_tokenizer(model, source.tokenizer, template, folder)


@contextmanager
def _quiet() -> Iterator[None]:
    """peft warns of what it has set right by itself, and of ties that the export takes care of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield
