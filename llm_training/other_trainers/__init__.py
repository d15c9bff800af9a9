"""Reads the options of LLaMA-Factory, ms-swift and transformers' Trainer as ours. docs/switching.md lists the rules."""
