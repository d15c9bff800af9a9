"""Lets a vocoder that is still training make a recording anew from its mel, for TensorBoard."""

import torch

from data_prep.prepared import PreparedData
from data_prep.vocoder.prepare import samples_of
from inference.vocoding import vocode
from modeling import exported
from modeling.hift.files import generator_weights
from modeling.hift.generator import Hift
from modeling.vocoder_owner import VocoderOwner
from training.task import Audio, Weights

_SECONDS = 10


def preview_vocoder(
    owner: VocoderOwner, data: PreparedData, device: torch.device, weights: Weights
) -> dict[str, Audio]:
    """The first row as the vocoder makes it, and as it was recorded. It is held out, if any rows are."""
    split = data.eval or data.train
    assert split is not None
    rate = owner.config.sampling_rate
    recorded = torch.from_numpy(samples_of(split.rows[0])[: _SECONDS * rate])
    generator = exported.with_weights(lambda: Hift(owner.config), generator_weights(weights), "the vocoder")
    rebuilt = vocode(generator.to(device).eval(), owner.log_mel(recorded))
    return {"speech": Audio(rebuilt, rate), "recording": Audio(recorded, rate)}
