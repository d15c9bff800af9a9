"""SFT and DPO beside TRL and ms-swift, and two ranks beside one."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.racing import Side, Work
from benchmarks.works.settings import (
    SEED,
    Settings,
    decoder_operations,
    in_plan_order,
    our_sides,
    prepared_split,
    write_rows,
)
from data_prep.llm.collator import collate, trained_mask
from modeling.llm.source import ModelSource
from training.batch_plan import BatchPlan, Layout
from training.options import DTYPES
from trainyard.errors import UserError

_LORA_RANK = 8


def _needed(path: str, flag: str) -> Path:
    if not Path(path).is_file():
        raise UserError(f"{flag} is needed for this work")
    return Path(path)


def _local_model(settings: Settings) -> Path:
    """So that no side is timed while it talks to a hub."""
    return ModelSource.open(settings.model).fetch_weights()


def language_costs(settings: Settings, batches: list[list[Any]], passes: list[int]) -> tuple[float, int]:
    """The operations, and the bytes of the weights and Adam's state. `passes` are as in `decoder_operations`."""
    model = ModelSource.open(settings.model).skeleton(torch.float32)
    matrices = [weight for weight in model.get_decoder().layers.parameters() if weight.ndim == 2]
    shape = (sum(map(torch.numel, matrices)), model.config.num_hidden_layers, model.config.hidden_size)
    operations = 0.0
    for batch in map(collate, batches):
        tokens = len(batch["shared"][0] if batch["shared"] else batch["tokens"])
        for count in passes:
            operations += decoder_operations(*shape, batch["lengths"], tokens, count)
            operations += 2 * count * model.lm_head.weight.numel() * len(batch["targets"])
    if 3 in passes:
        return operations, 12 * model.num_parameters()
    adapter = _LORA_RANK * sum(sum(matrix.shape) for matrix in matrices)
    return operations, DTYPES[settings.precision].itemsize * model.num_parameters() + 12 * adapter


def _typical_batches(lengths: np.ndarray, size: int, count: int) -> tuple[list[np.ndarray], float]:
    """Those of a few epochs that are nearest to the whole in their tokens, both real and padded."""
    plan = BatchPlan(lengths, SEED, size)
    batches = [batch for step in range(1, 200 + count) if len(batch := plan.examples(step)[1]) == size]
    tokens = np.array([(lengths[batch].sum(), lengths[batch].max() * size) for batch in batches])
    nearest = np.abs(tokens / tokens.mean(0) - 1).sum(1).argsort()[:count]
    return [batches[index] for index in nearest], 1 - tokens[:, 0].sum() / tokens[:, 1].sum()


def sft(train_type: str, settings: Settings, folder: Path) -> Work:
    source, size = _needed(settings.instructions, "--instructions"), 8 * settings.scale
    settings.ours("train_llm", folder, model=(model := _local_model(settings)), train_data=source)
    whole, records = (
        prepared_split(folder),
        [json.loads(line) for line in source.read_text().splitlines() if line.strip()],
    )
    if len(records) != len(whole.lengths):
        raise UserError("--instructions has rows that are left out")
    batches, padding = _typical_batches(whole.lengths, size, settings.all_steps)
    chosen = np.concatenate(batches).tolist()
    rows, timed = [whole.rows[index] for index in chosen], batches[settings.warm_up :]
    real = int(whole.lengths[np.concatenate(timed)].sum())
    encoded = [
        {"input_ids": row["tokens"], "labels": np.where(trained_mask(row), row["tokens"], -100).tolist()}
        for row in rows
    ]

    shared = {"model": model, "train_type": train_type, "global_batch_size": size}
    data = write_rows(folder / "ours.jsonl", in_plan_order([records[index] for index in chosen]))
    sides = our_sides(settings.ours("train_llm", folder, train_data=data, **shared))
    tokenized = write_rows(folder / "peers.jsonl", encoded)
    for name, package in (("TRL", "trl"), ("ms-swift", "swift")):
        for batching in ("padded", "padding-free", "length groups", "row by row"):
            command = settings.peer(package, f"{package}_sft", data=tokenized, batching=batching, **shared)
            sides.append(
                Side(f"{name}, {batching}", command, name * (batching != "padded"), batching != "length groups")
            )
    costs = language_costs(
        settings,
        [rows[start : start + size] for start in range(settings.warm_up * size, len(rows), size)],
        [3 if train_type == "full" else 2],
    )
    padded = sum(int(whole.lengths[batch].max()) * size for batch in timed)
    remark = f"Padded, these batches are {1 - real / padded:.0%} padding, and those of the whole set {padding:.0%}."
    return Work(
        f"SFT, {train_type}: {real:,} tokens",
        sides,
        settings.warm_up,
        real,
        "Tokens",
        *costs,
        settings.loss_tolerance(),
        remark,
    )


def dpo(settings: Settings, folder: Path) -> Work:
    """Timed without a warm-up, since our reference pass comes before the first step."""
    size, stored = 8 * settings.scale, json.loads(_needed(settings.preferences, "--preferences").read_text())
    pairs = [
        {
            "prompt": [{"role": "user", "content": "\n".join(filter(None, (row["instruction"], row["input"])))}],
            **{side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")},
        }
        for row in stored
        if row["chosen"] != row["rejected"]
    ][: size * settings.all_steps]
    shared = {"model": _local_model(settings), "train_type": "lora", "global_batch_size": size}
    data = write_rows(folder / "ours.jsonl", in_plan_order(pairs))
    sides = [
        *our_sides(settings.ours("train_preference", folder, train_data=data, **shared)),
        Side("TRL", settings.peer("trl", "trl_dpo", data=write_rows(folder / "peers.jsonl", pairs), **shared)),
    ]
    split = prepared_split(folder)
    plan = BatchPlan(split.lengths, SEED, size)
    batches = [[split.rows[int(index)] for index in plan.examples(step + 1)[1]] for step in range(plan.steps_in(1))]
    title = f"DPO with LoRA: {len(pairs)} pairs, with the reference's pass"
    return Work(
        title, sides, 0, len(pairs), "Pairs", *language_costs(settings, batches, [2, 1]), settings.loss_tolerance()
    )


def two_ranks(settings: Settings, folder: Path) -> Work:
    size, settings = 32 * settings.scale, replace(settings, steps=3 * settings.steps)
    shape = {
        "hidden_size": 256,
        "num_hidden_layers": 4,
        "max_length": 2048,
        "global_batch_size": size,
    }
    _, _, *flags = settings.ours(
        "train_llm", folder, train_data=_needed(settings.instructions, "--instructions"), **shape
    )
    sides = [
        Side(name, [sys.executable, "-m", "trainyard", "--num_processes", count, "train_llm", *flags], threads=1)
        for name, count in (("two ranks", 2), ("one rank", 1))
    ]
    lengths = prepared_split(folder).lengths
    batches = settings.timed_batches(lengths, size)
    shares = np.array([[lengths[own].sum() for (own,) in Layout(2).deal(batch, lengths)] for batch in batches])
    remark = f"The ranks' tokens in a step differ by at most {(shares.max(1) / shares.min(1)).max() - 1:.1%}."
    title = f"A small new model on rows of {lengths.min()} to {lengths.max()} tokens, one thread a rank"
    return Work(
        title, sides, settings.warm_up, shares.sum(), "Tokens", loss_tolerance=settings.loss_tolerance(), remark=remark
    )
