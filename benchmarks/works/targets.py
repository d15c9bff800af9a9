"""The works whose speed on a GPU has a target. They need no network: weights are random, in the published shapes."""

import string
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.racing import Side, Target, Work
from benchmarks.works import other_models
from benchmarks.works.language import language_costs
from benchmarks.works.settings import SEED, Settings, prepared_split, qwen2_shape, write_rows
from modeling.byte_tokenizer import new_byte_tokenizer
from modeling.devices import best_device
from training.batch_plan import BatchPlan

OURS = "Trainyard"
_COMPLETIONS_PER_PROMPT = 8
_TEMPLATE = "{% for turn in messages %}{{ turn.content + ('\\n' if turn.role == 'user' else eos_token) }}{% endfor %}"


def _optional(name: str, command: list[object], **settings: Any) -> Side:
    """A side whose failure leaves a gap in the table, and does not waste the GPU's time for the rest."""
    return Side(name, command, rivalry=name, **settings)


def cosyvoice(tokens: int, ratio: float, mfu: float, with_zero: bool, settings: Settings, folder: Path) -> Work:
    """We get clips of all lengths. The peer gets its best case: clips of the mean length, so that it never pads."""
    chance = np.random.default_rng(SEED)
    budget = tokens // 16 if settings.tiny else tokens
    clips = settings.all_steps * budget // 150  # a clip has 189 tokens on average, so one epoch has steps enough
    model = other_models.save_cosyvoice(settings, folder / "model")
    rows = [other_models.cosyvoice_row(seconds, chance) for seconds in other_models.like_ljspeech(clips, chance)]
    command = settings.ours(
        "train_cosyvoice",
        folder,
        config="cosyvoice/finetune",
        model=folder / "model",
        train_data=write_rows(folder / "ours.jsonl", rows),
        global_batch_tokens=budget,
        bistream_prob=0,  # which the peer does not have
        load_best_model_at_end=False,
    )
    split = prepared_split(folder)
    plan = BatchPlan(split.lengths, SEED, None, budget)
    timed = np.concatenate([plan.examples(step + 1)[1] for step in range(settings.warm_up, settings.all_steps)])
    lengths = split.lengths[timed].tolist()
    speech_tokens = sum(len(split.rows[int(index)]["speech_tokens"]) for index in timed)

    text = round((sum(lengths) - speech_tokens) / len(timed)) - 2  # a row also has a start and a task token
    speech = round(speech_tokens / len(timed))
    size = budget // (text + speech + 2)
    even_rows = [
        {
            "text_tokens": chance.integers(256, size=text).tolist(),
            "speech_tokens": chance.integers(256, size=speech).tolist(),
        }
        for _ in range(size * settings.all_steps)
    ]
    peer_flags = {"model": folder / "model", "data": write_rows(folder / "peer.jsonl", even_rows)}
    peer = _optional(
        "Trainer, upstream's way",
        settings.peer(None, "cosyvoice_trainer", global_batch_size=size, **peer_flags),
        same_first_batch=False,
        amount=size * (text + speech + 2) * settings.steps,
    )
    title = f"CosyVoice2, {tokens:,} tokens"
    sides = [Side(OURS, command), peer]
    targets = [Target(title, OURS, peer.name, ratio, mfu)]
    for stage, share in {2: 0.9, 3: 0.8}.items() if with_zero else ():
        sides.append(_optional(f"{OURS}, ZeRO-{stage}", [*command, f"--deepspeed=zero{stage}"]))
        targets.append(Target(f"{title}, ZeRO-{stage} on one device", sides[-1].name, OURS, share))
    return Work(
        title,
        sides,
        settings.warm_up,
        sum(lengths),
        "Tokens",
        other_models.cosyvoice_operations(model, lengths, speech_tokens),
        loss_tolerance=settings.loss_tolerance(),
        targets=targets,
    )


def _save_language_model(size: str, settings: Settings, folder: Path) -> Path:
    """With a tokenizer for bytes, whose end token is never sampled: its logit is 0, below the fifty highest."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=new_byte_tokenizer(["<|endoftext|>"]),
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=_TEMPLATE,
    )
    shape = qwen2_shape(size, settings.tiny)
    config = Qwen2Config(**shape, eos_token_id=tokenizer.eos_token_id, bos_token_id=None)
    torch.manual_seed(SEED)
    with best_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[tokenizer.eos_token_id] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()  # the sides need the whole GPU
    return folder


def _random_texts(count: int, tokens: int) -> list[str]:
    """They open differently, so that we cannot share their prefixes."""
    chance = np.random.default_rng(SEED)
    return ["".join(chance.choice(list(string.ascii_letters), tokens)) for _ in range(count)]


def language_model(size: str, train_type: str, rows_per_step: int, settings: Settings, folder: Path) -> Work:
    """Every row has the same length and every token is a target, so the peer wastes nothing."""
    with_liger = torch.cuda.is_available()
    length = 40 if settings.tiny else 2040
    settings = replace(settings, model=str(_save_language_model(size, settings, folder / "model")))
    texts = _random_texts(rows_per_step * settings.all_steps, length - 1)  # the end token follows
    shared = {"model": settings.model, "train_type": train_type, "global_batch_size": rows_per_step}
    data = write_rows(folder / "ours.jsonl", [{"text": text} for text in texts])
    command = settings.ours("train_llm", folder, train_data=data, stage="pt", **shared)

    split = prepared_split(folder)
    plan = BatchPlan(split.lengths, SEED, rows_per_step)
    batches = [[split.rows[int(row)] for row in plan.examples(step + 1)[1]] for step in range(settings.all_steps)]
    encoded = write_rows(folder / "peer.jsonl", [{"input_ids": row["tokens"]} for batch in batches for row in batch])
    peer = _optional(
        "TRL + Liger" if with_liger else "TRL, since Liger needs a GPU",
        settings.peer("trl", "trl_sft", data=encoded, liger=with_liger, **shared),
    )
    timed = batches[settings.warm_up :]
    operations, resident_bytes = language_costs(settings, timed, [3 if train_type == "full" else 2])
    title = f"{size} {'LoRA' if train_type == 'lora' else train_type}, {rows_per_step} rows of 2,040"
    return Work(
        title,
        [Side(OURS, command), peer],
        settings.warm_up,
        sum(len(row["tokens"]) for batch in timed for row in batch),
        "Tokens",
        operations,
        resident_bytes,
        settings.loss_tolerance(),
        targets=[Target(title, OURS, peer.name, 1.5, 0.48)],
    )


def grpo(settings: Settings, folder: Path) -> Work:
    """64 completions a step. No completion ends early, so both sides write the same number of tokens."""
    prompts_per_step = 8
    length = 4 if settings.tiny else 256
    texts = _random_texts(prompts_per_step * settings.all_steps, 8 if settings.tiny else 64)
    shared = {
        "model": _save_language_model("0.5B", settings, folder / "model"),
        "train_type": "lora",
        "global_batch_size": prompts_per_step,
        "num_generations": _COMPLETIONS_PER_PROMPT,
        "max_completion_length": length,
    }
    data = write_rows(folder / "ours.jsonl", [{"prompt": text} for text in texts])
    command = settings.ours("train_grpo", folder, train_data=data, reward_funcs="repetition", **shared)
    rendered = write_rows(folder / "peer.jsonl", [{"prompt": text + "\n"} for text in texts])
    peer = _optional("TRL", settings.peer("trl", "trl_grpo", data=rendered, **shared), same_first_batch=False)
    sides = [Side(OURS, command), peer]
    title = "GRPO, 0.5B LoRA"
    targets = [Target(title, OURS, peer.name, 6)]
    tokens = settings.steps * prompts_per_step * _COMPLETIONS_PER_PROMPT * length
    return Work(title, sides, settings.warm_up, tokens, "Tokens", targets=targets)


def beside_its_plain_form(
    make_work: Callable[[Settings, Path], Work], title: str, settings: Settings, folder: Path
) -> Work:
    """A step has 64 clips, 24 pages or 16 images."""
    work = make_work(replace(settings, scale=1 if settings.tiny else 8), folder)
    ours, plain = work.sides
    plain.rivalry = plain.name
    return replace(work, targets=[Target(title, ours.name, plain.name, 1.5)])


WORKS: dict[str, Callable[[Settings, Path], Work]] = {
    "cosyvoice_8000": partial(cosyvoice, 8000, 2.3, 0.35, False),
    "cosyvoice_32000": partial(cosyvoice, 32000, 2.4, 0.42, True),
    "full_1.5b": partial(language_model, "1.5B", "full", 5),
    "lora_7b": partial(language_model, "7B", "lora", 3),
    "grpo": grpo,
    "ernie_sat": partial(beside_its_plain_form, other_models.ernie_sat, "ERNIE-SAT"),
    "graphdoc": partial(beside_its_plain_form, other_models.graphdoc, "GraphDoc"),
    "linenet": partial(beside_its_plain_form, other_models.linenet, "LineNet"),
}
