"""TRL's SFTTrainer on rows that are tokenized already."""

from datasets import Dataset
from trainer_side import PrintSteps, arguments, lora, read_flags, weights_dtype
from trl import SFTConfig, SFTTrainer

flags, rows = read_flags()
settings = {
    "padding_free": flags.batching == "padding-free",
    "max_length": None,
    "model_init_kwargs": {"dtype": weights_dtype(flags)},
}
SFTTrainer(
    flags.model,
    SFTConfig(**arguments(flags), **settings),
    train_dataset=Dataset.from_list(rows),
    peft_config=lora(flags),
    callbacks=[PrintSteps()],
).train()
