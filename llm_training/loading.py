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

from exporting.on_demand import as_starting_model
from llm_training.cut_down import cut_down
from llm_training.probe import choose_forward
from llm_training.run_models import models_of, open_pinned
from llm_training.tuners.rope import with_longer_context
from llm_training.tuning import quantization, shrink_as_if_quantized
from modeling.chunked_head import LogitShape
from modeling.llm.adapters import is_tied, merged, untie_head
from modeling.llm.deferred import CPU
from modeling.llm.forward import Forward
from modeling.llm.source import ModelSource
from modeling.llm.vision import set_attention
from modeling.packed_attention import PACKED
from training.options import DTYPES
from training.run import Run
from training.self_check import plain_kernels
from trainyard import run_folder
from trainyard.errors import UserError
from trainyard.text_files import read_text

logger = logging.getLogger(__name__)


def open_source(run: Run[Any], gives_rewards: bool = False) -> ModelSource:
    """Opens the model that is to be trained, without its weights."""
    options = run.options
    if options.model:
        source = open_named(run, "model", may_give_rewards=gives_rewards)
        if options.from_scratch:
            source = replace(source, base_name=None, adapter=None, generation_config=None)
            models_of(run).sources["model"] = source
    else:
        source = ModelSource.new(options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    source = stretched(source, options)
    return source.as_reward_model() if gives_rewards else source


def stretched(source: ModelSource, options: Any) -> ModelSource:
    if not options.rope_scaling:
        return source
    source = replace(source, config=with_longer_context(source.config, options.rope_scaling, options.max_length))
    logger.info("With --rope_scaling, the context holds %d tokens", source.setting("max_position_embeddings"))
    return source


def open_named(run: Run[Any], option: str, may_give_rewards: bool = False, name: str | None = None) -> ModelSource:
    """Opens the model that an option names, or `name` in its place."""
    name = name or getattr(run.options, option)
    source = open_pinned(run, option, as_starting_model(name, run.options.eval_only, run.options.trust_remote_code))
    if source.holds_reward_head and not may_give_rewards:
        raise UserError(f"--{option} {name} is a reward model, not a language model")
    models_of(run).sources[option] = source
    return source


def open_reference(run: Run[Any], policy: ModelSource) -> ModelSource | None:
    """Opens what `--ref_model` names. None stands for `--model` as it starts."""
    options = run.options
    name = options.ref_model
    if options.eval_only and not name:
        name = _reference_of_training(Path(options.model))
        logger.info("The reference is %s; --ref_model names another", name or "--model itself")
    if not name:
        models_of(run).start_is_reference = True
        return None
    reference = open_named(run, "ref_model", name=name)
    if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise UserError("--ref_model has another tokenizer than --model")
    return reference


def _reference_of_training(model: Path) -> str | None:
    """A model that still lies in the folder of its alignment run is evaluated against that run's reference."""
    if model.name != run_folder.FINAL and not run_folder.is_checkpoint(model):
        return None
    config_path = model.with_name(run_folder.CONFIG)
    if not config_path.is_file():
        return None
    config = yaml.safe_load(read_text(config_path))
    if "ref_model" not in config:
        return None
    return config["ref_model"] or config["model"]


def load(
    run: Run[Any],
    source: ModelSource,
    dtype: torch.dtype,
    sharded: bool,
    quantized: bool,
    broadcast_from_main: bool = False,
) -> tuple[Any, Forward, str, str]:
    """Returns the base model, how to run it, its attention in training, and its attention for cached decoding.

    A model that is `sharded` by ZeRO-3, or just `dealt_out` by the engine, has values on rank 0 only.
    """
    if models_of(run).loading == "skeleton":
        return source.skeleton(dtype), Forward(logit_shape=LogitShape()), "eager", "eager"
    on_main_only = sharded or broadcast_from_main
    if source.base_name:
        if on_main_only:
            run.prepare(source.fetch_weights)
        else:
            run.fetch(source.fetch_weights)
    with run.watchdog.paused():
        torch.manual_seed(run.options.seed)
        if on_main_only:
            model = _load_on_main(run, source, dtype)
        else:
            device = run.world.device if source.base_name else CPU
            model = source.load_base(dtype, device, quantization(run.options) if quantized else None)
        is_off_device = on_main_only or source.base_name is None
        forward, attention, cached_attention = run.world.on_main(lambda: _probe(run, model, is_off_device))
    if sharded and forward.most_padding == 0:
        raise UserError("this model can be neither packed nor padded, which rules out ZeRO-3. Use zero2")
    if sharded:
        forward.most_padding = 1  # All ranks must call the model equally often.
    return model, forward, attention, cached_attention


def _load_on_main(run: Run[Any], source: ModelSource, dtype: torch.dtype) -> Any:
    """The other ranks get a skeleton."""
    if not run.world.is_main:
        model = source.skeleton(dtype)
    elif source.can_defer and models_of(run).loading == "deferred":
        model = source.deferred_base(dtype)
    else:
        model = source.load_base(dtype, CPU)
    is_tied_on_main = run.world.on_main(lambda: is_tied(model))
    if is_tied(model) and not is_tied_on_main:  # Only the stored weights show this.
        untie_head(model)
    return model


def _probe(run: Run[Any], model: Any, is_off_device: bool) -> tuple[Forward, str, str]:
    probed = cut_down(model, run.world.device) if is_off_device else model
    image_batch = models_of(run).image_batch
    with plain_kernels():
        forward, attention = choose_forward(probed, run.options.attn_impl, image_batch() if image_batch else None)
    # Decoding from a cache needs masks, which packed attention does not take.
    cached_attention = probed.config._attn_implementation if attention == PACKED else attention
    return forward, attention, cached_attention


def take_buffers_from_main(run: Run[Any], model: Any) -> None:
    """ZeRO-1 and 2 send only parameters to the other ranks, whose skeletons lack a router's stored bias, say."""
    buffers = run.on_main(lambda: dict(model.named_buffers(remove_duplicate=False)))
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._buffers[attribute] = buffer


def load_frozen(run: Run[Any], source: ModelSource, sharded: bool) -> tuple[Any, Forward]:
    """Loads a reward model or a reference. A reference is quantized like the policy, so that the two start alike."""
    quantized = not source.gives_rewards
    model, forward, attention, _ = load(run, source, DTYPES[run.options.precision], sharded, quantized)
    set_attention(model, attention)
    with quiet_peft():
        model = source.with_adapter(model, device=run.world.device).requires_grad_(False)
    if quantized and models_of(run).loading == "skeleton":
        shrink_as_if_quantized(model, run.options)
    return model, forward


def with_adapter_merged(model: Any, source: ModelSource, device: torch.device = CPU) -> Any:
    """`device` does the arithmetic for a model with deferred parameters."""
    if source.adapter is None:
        return model
    with quiet_peft():
        return merged(source.with_adapter(model, device=device), device)


@contextmanager
def quiet_peft() -> Iterator[None]:
    """peft warns of what it has set right by itself, and of ties that the export takes care of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield
