"""Sampling completions during training, and rewarding them."""
