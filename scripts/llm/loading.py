"""Opens and loads the models of a run, on every rank."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from modeling.llm.export import merged
from modeling.llm.forward import Forward
from modeling.llm.probe import choose_forward
from modeling.llm.source import ModelSource
from training.options import DTYPES
from training.run import Run
from trainyard.errors import UserError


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
        if run.world.size > 1:
            run.prepare(lambda: bool(ModelSource.open(name, trusted)))  # one download for all
        source = ModelSource.open(name, trusted)
    except UserError as error:
        raise UserError(str(error).replace("--model", f"--{option}", 1)) from None
    if source.holds_reward_head and not may_give_rewards:
        raise UserError(f"--{option} {name} is a reward model, not a language model")
    return source


def open_reference(run: Run[Any], policy: ModelSource) -> ModelSource | None:
    """What `--ref_model` names. Evaluating alone, `--model` would be compared with itself, so it needs one."""
    if run.options.ref_model:
        reference = open_named(run, "ref_model")
        if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise UserError("--ref_model has another tokenizer than --model")
        return reference
    if run.options.eval_only and not policy.adapter:
        raise UserError("--eval_only needs --ref_model: the model that the training started from")
    return replace(policy, adapter=None) if run.options.eval_only else None


def load(
    run: Run[Any], source: ModelSource, dtype: torch.dtype, sharded: bool, quantization: Any = None
) -> tuple[Any, Forward, str]:
    """The base model, how to run it, and with which attention.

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
            model = source.load_base(dtype, device, quantization)
        forward, attention = run.world.on_main(lambda: choose_forward(model, run.options.attn_impl))
    if sharded and forward.most_padding == 0:
        raise UserError("this model can be neither packed nor padded, which rules out ZeRO-3. Use zero2")
    if sharded:
        forward.most_padding = 1  # all ranks must call the model equally often
    return model, forward, attention


def load_frozen(run: Run[Any], source: ModelSource, sharded: bool) -> tuple[Any, Forward]:
    """A reference or reward model, with its adapter merged."""
    model, forward, attention = load(run, source, DTYPES[run.options.precision], sharded)
    model = with_adapter_merged(model, source)
    model.set_attn_implementation(attention)
    return model.requires_grad_(False), forward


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
