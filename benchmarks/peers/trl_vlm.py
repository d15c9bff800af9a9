"""TRL's side of benchmarks/vlm_funsd.py: the same rows, adapter and images, without gradient checkpointing."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def main(model: str, data: str, output_dir: str, batch_size: str, steps: str) -> None:
    rows = []
    for row in map(json.loads, Path(data).read_bytes().splitlines()):
        question, answer = row["messages"]
        question["content"] = question["content"].removeprefix("<image>")
        image = Image.open(Path(data).with_name(row["images"][0]))
        rows.append({"prompt": [question], "completion": [answer], "images": [image]})
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.do_image_splitting = False
    has_gpu = torch.cuda.is_available()
    settings = SFTConfig(
        output_dir,
        per_device_train_batch_size=int(batch_size),
        max_steps=int(steps),
        max_length=None,
        gradient_checkpointing=False,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock()
    SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16 if has_gpu else torch.float32),
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules=r".*text_model.*_proj"),
        callbacks=[clock],
    ).train()
    first, *_, last = clock.step_ends
    print(f"TRL: {(int(steps) - 1) * int(batch_size) / (last - first):.3f} rows a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
