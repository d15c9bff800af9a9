"""Real tokens per second of train_llm.py beside transformers' own loss on padded batches, over the same steps.

python benchmarks/llm_speed.py --data self_instruct.jsonl
"""

import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.measuring import measure_script
from data_prep.llm.collator import trained_mask
from data_prep.prepared import PreparedSplit, open_split
from training.batch_plan import BatchPlan
from training.command_line import option, parse
from trainyard.errors import UserError, exit_on_explained_error

SEED, RATE = 42, 1e-5


@dataclass
class Options:
    data: str = option("", "A file of conversations", is_path=True)
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder", is_path=True)
    train_type: Literal["lora", "full"] = option("lora", "On both sides")
    batch_size: int = option(8, "Rows in a step", at_least=1)
    max_steps: int | None = option(None, "Default: one epoch", at_least=1)
    padded_tokens: int = option(4096, "A larger padded batch runs in slices of its rows, to fit the memory", at_least=1)


def run_ours(options: Options, folder: Path) -> tuple[list[dict[str, Any]], PreparedSplit]:
    flags = {"model": options.model, "train_data": options.data, "train_type": options.train_type, "seed": SEED}
    flags.update(global_batch_size=options.batch_size, learning_rate=RATE, lr_scheduler_type="constant", eval_ratio=0)
    flags.update(output_dir=folder / "run", cache_dir=folder / "cache", logging_steps=1, report_to="none")
    flags.update({"max_steps": options.max_steps} if options.max_steps else {"num_train_epochs": 1}, precision="fp32")
    measure_script("ours, from launch to exit", "train_llm", flags)
    split = open_split(next(folder.glob("cache/llm-*")), "train")
    assert split is not None
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()], split


def run_padded(options: Options, batches: list[list[dict[str, Any]]]) -> tuple[float, float]:
    """The seconds of all steps, and the first loss."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
    if options.train_type == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses, started = torch.optim.AdamW(trainable, RATE, weight_decay=0, fused=True), [], time.perf_counter()
    for rows in batches:
        tokens = pad_sequence([torch.tensor(row["tokens"]) for row in rows], batch_first=True).to(device)
        real = pad_sequence([torch.ones(len(row["tokens"])) for row in rows], batch_first=True).to(device)
        trained = pad_sequence([torch.from_numpy(trained_mask(row)) for row in rows], batch_first=True).to(device)
        size, total = max(1, options.padded_tokens // tokens.shape[1]), 0.0
        for ids, mask, labels in zip(
            *(part.split(size) for part in (tokens, real, tokens.where(trained, -100))), strict=True
        ):
            loss = model(ids, mask, labels=labels, num_items_in_batch=trained.sum(), use_cache=False).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return time.perf_counter() - started, losses[0]


def main(options: Options) -> None:
    if not options.data:
        raise UserError("--data is needed")
    with tempfile.TemporaryDirectory() as scratch:
        records, split = run_ours(options, Path(scratch))
        plan = BatchPlan(split.lengths, SEED, options.batch_size)
        steps = [plan.examples(record["step"])[1] for record in records]
        batches = [[split.rows[int(example)] for example in examples] for examples in steps]
    real = [int(split.lengths[examples].sum()) for examples in steps]
    padded = sum(int(split.lengths[examples].max()) * len(examples) for examples in steps)
    ours = sum(tokens / record["tokens_per_second"] for tokens, record in zip(real, records, strict=True))
    print(f"{len(steps)} steps, {sum(real):,} real tokens, {padded:,} with padding")
    print(f"ours: {sum(real) / ours:.0f} tokens/s, first loss {records[0]['loss']:.5f}", flush=True)
    theirs, first_loss = run_padded(options, batches)
    print(f"padded: {sum(real) / theirs:.0f} tokens/s, first loss {first_loss:.5f}\nratio: {theirs / ours:.2f}")
    if abs(first_loss / records[0]["loss"] - 1) > 1e-3:
        sys.exit("the two sides do not compute the same loss")


if __name__ == "__main__":
    with exit_on_explained_error():
        main(parse(Options, sys.argv[1:], __doc__.partition("\n")[0]))
