"""ms-swift's SFT pipeline. Its template is made to look rows up, so that it trains on the same tokens as the others."""

import json
from pathlib import Path
from typing import Any

from swift import SftArguments, sft_main
from swift.callbacks import callbacks_map
from swift.template import Template
from trainer_side import PrintSteps, arguments, read_flags, weights_dtype


def look_up(_template: Any, row: Any, **_: Any) -> dict[str, Any]:
    encoded = rows[int(row["messages"][0]["content"])]
    return {**encoded, "lengths": [len(encoded["input_ids"])], "length": len(encoded["input_ids"])}


flags, rows = read_flags()
Template.encode, callbacks_map["print_steps"] = look_up, lambda *_: PrintSteps()
turns = [[{"role": role, "content": str(index)} for role in ("user", "assistant")] for index in range(len(rows))]
(indices := Path(flags.output_dir, "indices.jsonl")).write_text(
    "\n".join(json.dumps({"messages": own}) for own in turns)
)
shared = arguments(flags)
is_grouped = shared.pop("train_sampling_strategy") != "sequential"
sft_main(
    SftArguments(
        model=flags.model,
        model_type="llama",
        template="chatml",
        torch_dtype=str(weights_dtype(flags)).removeprefix("torch."),
        tuner_type=flags.train_type,
        lora_dropout=0.0,
        dataset=[str(indices)],
        dataset_shuffle=False,
        train_dataloader_shuffle=is_grouped,
        group_by_length=is_grouped,
        padding_free=flags.batching == "padding-free",
        callbacks=["print_steps"],
        fp16=False,
        check_model=False,  # or it would call its hub
        **shared,
    )
)
