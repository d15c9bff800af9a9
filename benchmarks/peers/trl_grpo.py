"""TRL's GRPOTrainer, with our defaults for sampling and the KL, and our reward against repetition."""

from typing import Any

from datasets import Dataset
from trainer_side import PrintSteps, arguments, lora, read_flags, weights_dtype
from trl import GRPOConfig, GRPOTrainer


def repetition(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(zip(ids, ids[1:], ids[2:], strict=False))) / max(1, len(ids) - 2) - 1 for ids in completion_ids]


flags, rows = read_flags()
settings = {
    **arguments(flags),
    "per_device_train_batch_size": flags.global_batch_size * flags.num_generations,  # TRL counts completions
    "num_generations": flags.num_generations,
    "max_completion_length": flags.max_completion_length,
    "model_init_kwargs": {"dtype": weights_dtype(flags)},
}
GRPOTrainer(
    flags.model,
    repetition,
    GRPOConfig(**settings, beta=0.04, temperature=0.9, top_p=0.9, top_k=50),
    train_dataset=Dataset.from_list(rows),
    peft_config=lora(flags),
    callbacks=[PrintSteps()],
).train()
