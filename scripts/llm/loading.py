"""Opens and loads the models of a run, on every rank."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from modeling.llm.export import merged
from modeling.llm.forward import Forward
from modeling.llm.probe import choose_forward
from modeling.llm.source import ModelSource
from modeling.packed_attention import PACKED
from scripts.llm.tuners import quantization
from training.options import DTYPES
from training.run import Run
from trainyard import run_folder
from trainyard.errors import UserError
from trainyard.text_files import read_text

logger = logging.getLogger(__name__)


def open_source(run: Run[Any], gives_rewards: bool = False) -> ModelSource:
    """Of the model that is trained."""
    options = run.options
    if options.model:
        source = open_named(run, "model", may_give_rewards=gives_rewards)
        source = replace(source, base_name=None, adapter=None) if options.from_scratch else source
    else:
        source = ModelSource.new(options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    return source.as_reward_model() if gives_rewards else source


def open_named(run: Run[Any], option: str, may_give_rewards: bool = False) -> ModelSource:
    name, trusted = getattr(run.options, option), run.options.trust_remote_code
    try:
        source = run.fetch(lambda: ModelSource.open(name, trusted))
    except UserError as error:
        raise UserError(str(error).replace("--model", f"--{option}", 1)) from None
    if source.holds_reward_head and not may_give_rewards:
        raise UserError(f"--{option} {name} is a reward model, not a language model")
    return source


def open_reference(run: Run[Any], policy: ModelSource) -> ModelSource | None:
    """What `--ref_model` names, or None for `--model` as it starts."""
    options = run.options
    if options.eval_only and not options.ref_model:
        options.ref_model = _reference_of_training(Path(options.model))
        logger.info("The reference is %s; --ref_model names another", options.ref_model or "--model itself")
    if not options.ref_model:
        return None
    reference = open_named(run, "ref_model")
    if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise UserError("--ref_model has another tokenizer than --model")
    return reference


def _reference_of_training(model: Path) -> str | None:
    """For a `final/` that still lies in the folder of its alignment run."""
    if model.name != run_folder.FINAL or not (path := model.with_name(run_folder.CONFIG)).is_file():
        return None
    config = yaml.safe_load(read_text(path))
    return config["ref_model"] or config["model"] if "ref_model" in config else None


def load(
    run: Run[Any], source: ModelSource, dtype: torch.dtype, sharded: bool, quantized: bool
) -> tuple[Any, Forward, str, str]:
    """The base model, how to run it and with which attention, and the attention for cached decoding.

    If it is to be `sharded`, only rank 0 reads the weights, on the CPU. The engine deals them out.
    """
    if source.base_name:
        run.on_main(source.fetch_weights)
    with run.watchdog.paused():
        torch.manual_seed(run.options.seed)
        if sharded and not run.world.is_main:
            model = source.skeleton(dtype)
        else:
            device = torch.device("cpu") if sharded or source.base_name is None else run.world.device
            model = source.load_base(dtype, device, quantization(run.options) if quantized else None)
        forward, attention = run.world.on_main(lambda: choose_forward(model, run.options.attn_impl))
        with_masks = run.world.on_main(lambda: model.config._attn_implementation) if attention == PACKED else attention
    if sharded and forward.most_padding == 0:
        raise UserError("this model can be neither packed nor padded, which rules out ZeRO-3. Use zero2")
    if sharded:
        forward.most_padding = 1  # all ranks must call the model equally often
    return model, forward, attention, with_masks


def load_frozen(run: Run[Any], source: ModelSource, sharded: bool) -> tuple[Any, Forward]:
    """A reward model, or a reference, which is quantized like the policy so that the two start alike."""
    model, forward, attention, _ = load(run, source, DTYPES[run.options.precision], sharded, not source.gives_rewards)
    model.set_attn_implementation(attention)
    with quiet_peft():
        return source.with_adapter(model).requires_grad_(False), forward


def with_adapter_merged(model: Any, source: ModelSource) -> Any:
    if source.adapter is None:
        return model
    with quiet_peft():
        return merged(source.with_adapter(model))


@contextmanager
def quiet_peft() -> Iterator[None]:
    """It warns of what it has set right by itself, and of ties that the export takes care of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield
