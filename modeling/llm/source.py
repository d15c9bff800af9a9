"""What `--model` names: a transformers model, or an adapter on one. Or nothing, for a new small model."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from modeling.byte_tokenizer import new_byte_tokenizer
from modeling.model_source import find_model
from trainyard.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "adapter_model.*")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


@dataclass
class ModelSource:
    config: Any
    tokenizer: Any
    base_name: str | None = None
    """The hub id or folder of the base weights. None stands for random ones."""
    adapter: Path | None = None
    trust_remote_code: bool = False
    gives_rewards: bool = False
    """Whether the head is one number, as in transformers' sequence classifiers."""

    @classmethod
    def open(cls, name: str, trust_remote_code: bool = False) -> "ModelSource":
        """Fetches and reads everything but the base weights."""
        transformers.utils.logging.disable_progress_bar()
        folder = base = find_model(name, _SMALL_FILES)
        adapter = folder if (folder / ADAPTER_CONFIG).is_file() else None
        with _explained(name):
            if adapter:
                name = json.loads((adapter / ADAPTER_CONFIG).read_text(encoding="utf-8"))["base_model_name_or_path"]
                base = _find_base(name, adapter)
            if not (base / "config.json").is_file():
                advice = f". Give {base / 'final'}" if (base / "final").is_dir() else ""
                raise UserError(f"--model: {base} has no config.json or {ADAPTER_CONFIG}{advice}")
            config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
            tokenizer_folder = folder if (folder / "tokenizer_config.json").is_file() else base
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=trust_remote_code)
        if tokenizer.eos_token is None or not tokenizer("a", add_special_tokens=False).input_ids:
            raise UserError(f"--model: {tokenizer_folder} has no tokenizer, or one without an end token")
        return cls(config, tokenizer, name, adapter, trust_remote_code)

    @classmethod
    def new(cls, hidden_size: int, layers: int, heads: int) -> "ModelSource":
        """A Llama that reads text as bytes."""
        transformers.utils.logging.disable_progress_bar()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=new_byte_tokenizer(["<|end|>"]), eos_token="<|end|>")
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=hidden_size,
            intermediate_size=3 * hidden_size,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
        return cls(config, tokenizer)

    def as_reward_model(self) -> "ModelSource":
        config = copy.deepcopy(self.config)
        config.num_labels = 1
        if self.setting("pad_token_id") is None:  # without one, transformers refuses batches
            padding = self.tokenizer.pad_token_id
            config.get_text_config().pad_token_id = self.tokenizer.eos_token_id if padding is None else padding
        return replace(self, config=config, gives_rewards=True)

    @property
    def holds_reward_head(self) -> bool:
        if self.adapter:
            return self.adapter_settings.get("task_type") == "SEQ_CLS"
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())

    @property
    def signature(self) -> list[Any]:
        """Changes when the stored weights do."""
        folders = [*([self.fetch_weights()] if self.base_name else []), *([self.adapter] if self.adapter else [])]
        files = sorted(file for folder in folders for file in folder.glob("*model*") if file.is_file())
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def setting(self, name: str) -> Any:
        """Of the text model, where the config has several parts."""
        return getattr(self.config.get_text_config(), name, None)

    @property
    def adapter_settings(self) -> dict[str, Any]:
        return json.loads((self.adapter / ADAPTER_CONFIG).read_text(encoding="utf-8")) if self.adapter else {}

    def fetch_weights(self) -> Path:
        assert self.base_name is not None
        for pattern in _WEIGHT_FILES:
            if any((folder := find_model(self.base_name, [pattern])).glob(pattern)):
                return folder
        raise UserError(f"--model: {self.base_name} has no weights ({' or '.join(_WEIGHT_FILES)})")

    def skeleton(self, dtype: torch.dtype, config: Any = None) -> Any:
        """The model with real buffers, but parameters that take no memory."""
        with _explained(self.base_name), _parameters_on_meta():
            model = self._from_config(config or self.config, dtype)
        model.tie_weights()
        return model

    def load_base(self, dtype: torch.dtype, device: torch.device, quantization: Any = None) -> Any:
        if self.base_name is None:
            return self._with_blank_score(self._from_config(self.config, dtype).to(device))
        with _explained(self.base_name), _without_load_report(self.gives_rewards):
            model, report = self._auto_class.from_pretrained(
                self.fetch_weights(),
                config=copy.deepcopy(self.config),
                dtype=dtype,
                device_map={"": device},
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **({"quantization_config": quantization} if quantization else {}),
            )
        if "score.weight" in report["missing_keys"]:
            self._with_blank_score(model)
        if missing := sorted(set(report["missing_keys"]) - {"score.weight"}):  # transformers would fill them at random
            raise UserError(f"--model: {self.base_name} lacks {len(missing)} weight(s), such as {missing[0]}")
        return model

    def _with_blank_score(self, model: Any) -> Any:
        """A new reward head prefers nothing."""
        if self.gives_rewards:
            nn.init.zeros_(model.score.weight)
        return model

    def with_adapter(self, base: Any, trainable: bool = False) -> Any:
        """`base` under the adapter that `--model` names, if it names one."""
        if self.adapter is None:
            return base
        with _explained(str(self.adapter)), warnings.catch_warnings():
            if base.device.type == "meta":  # a skeleton takes no values, and needs none
                warnings.simplefilter("ignore")
            config = PeftConfig.from_pretrained(self.adapter)
            if self.gives_rewards and not self.holds_reward_head:  # a language model's adapter, without its head
                config.task_type = None
            return PeftModel.from_pretrained(
                base, self.adapter, is_trainable=trainable, config=config, torch_device="cpu"
            )

    @property
    def _auto_class(self) -> Any:
        return AutoModelForSequenceClassification if self.gives_rewards else AutoModelForCausalLM

    def _from_config(self, config: Any, dtype: torch.dtype) -> Any:
        return self._auto_class.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=self.trust_remote_code
        )


def _find_base(name: str | None, adapter: Path) -> Path:
    try:
        return find_model(name or "(none)", _SMALL_FILES)
    except UserError:
        raise UserError(
            f"--model: {adapter} is an adapter on {name}, which cannot be found. "
            f"Mend base_model_name_or_path in its {ADAPTER_CONFIG}"
        ) from None


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


@contextmanager
def _without_load_report(is_expected: bool) -> Iterator[None]:
    """A language model has a head that a reward model lacks, and the other way round."""
    level = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity(transformers.utils.logging.ERROR if is_expected else level)
    try:
        yield
    finally:
        transformers.utils.logging.set_verbosity(level)


@contextmanager
def _explained(name: str | None) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        cause = " ".join(str(error).partition("Model type should be one of")[0].split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it brings its own code. If you trust that, add --trust_remote_code true"
        raise UserError(f"--model: {name} cannot be opened as a causal language model: {cause}") from None
