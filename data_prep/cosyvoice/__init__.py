"""The data of CosyVoice's language model and of its flow."""
