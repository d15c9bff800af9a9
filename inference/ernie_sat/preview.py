"""Lets a model that is still training fill in a masked utterance, for TensorBoard."""

import numpy as np
import torch

from data_prep.ernie_sat.drawing import draw_mels
from data_prep.ernie_sat.masking import Collator
from data_prep.prepared import PreparedData
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import pack
from training.task import Weights


@torch.no_grad()
def preview_infilling(
    source: ErnieSatFolder, collator: Collator, data: PreparedData, weights: Weights
) -> dict[str, torch.Tensor]:
    """Draws an evaluation row's mel, what the model gets of it, and what the model makes of that."""
    assert data.eval is not None
    by_length = np.argsort(data.eval.lengths)
    upper_quartile = int(by_length[len(by_length) * 3 // 4])  # A short row has little to fill in.
    utterance = collator.mask(data.eval.rows[upper_quartile], np.random.default_rng(0))
    model = source.build_model(weights).eval()
    predicted_mels, _ = model(pack([utterance]))

    target = utterance.speech  # [frames, bins]
    is_masked = utterance.masked_frames[:, None]
    masked = target.masked_fill(is_masked, torch.nan)
    rebuilt = torch.where(is_masked, predicted_mels[-1], target)
    return {"target_masked_rebuilt": draw_mels([source.statistics.restore(mel) for mel in (target, masked, rebuilt)])}
