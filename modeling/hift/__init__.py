"""HiFT, the vocoder that turns a mel spectrogram into audio, for CosyVoice and for ERNIE-SAT."""
