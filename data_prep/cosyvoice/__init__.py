"""Text and speech tokens for the CosyVoice2 language model."""
