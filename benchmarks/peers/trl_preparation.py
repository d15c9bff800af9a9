"""Prepares a JSONL of chats as TRL's SFTTrainer does before it trains. `llm_data.py` times it."""

import argparse

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--train_data", "--cache_dir"):
        parser.add_argument(name, required=True)
    parser.add_argument("--preprocessing_num_workers", type=int, required=True)
    options = parser.parse_args()

    rows = load_dataset("json", data_files=options.train_data, split="train", cache_dir=options.cache_dir)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # The trainer needs a model. Ours loads no weights to prepare, so this one is tiny.
    shape = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config = SFTConfig(
        options.cache_dir, dataset_num_proc=options.preprocessing_num_workers, use_cpu=True, bf16=False, report_to=[]
    )
    model = AutoModelForCausalLM.from_config(shape)
    trainer = SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer)
    assert len(trainer.train_dataset) == len(rows)


if __name__ == "__main__":
    main()
