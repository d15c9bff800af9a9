"""TRL's DPOTrainer."""

from datasets import Dataset
from trainer_side import PrintSteps, arguments, lora, read_flags, weights_dtype
from trl import DPOConfig, DPOTrainer

flags, rows = read_flags()
DPOTrainer(
    flags.model,
    args=DPOConfig(**arguments(flags), model_init_kwargs={"dtype": weights_dtype(flags)}),
    train_dataset=Dataset.from_list(rows),
    peft_config=lora(flags),
    callbacks=[PrintSteps()],
).train()
