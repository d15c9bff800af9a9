"""HiFT, the vocoder that turns a mel spectrogram into audio, for CosyVoice and for ERNIE-SAT."""

from modeling.hift.gan import Gan
from modeling.hift.generator import Hift
from modeling.hift.losses import feature_matching_loss, least_squares_loss, relativistic_loss
from modeling.hift.source import source_noise

__all__ = ["Gan", "Hift", "feature_matching_loss", "least_squares_loss", "relativistic_loss", "source_noise"]
