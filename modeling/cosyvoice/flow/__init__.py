"""The flow model, which turns speech tokens and a speaker vector into a mel spectrogram."""
