"""The CosyVoice2 language model: text tokens in, speech tokens out."""
