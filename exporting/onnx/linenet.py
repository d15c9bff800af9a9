"""LineNet's whole detection as one graph. Its steps have fixed sizes, with masks for what is not there."""

import math

import torch
from torch import nn

from data_prep.linenet.collator import ROOM_TO_ZOOM
from exporting.onnx.images import resized, size_of
from modeling.linenet.maps import find_peaks, pair_support
from modeling.linenet.model import LineNet


class LineNetGraph(nn.Module):
    def __init__(self, model: LineNet) -> None:
        super().__init__()
        self.model = model
        config = model.config
        self._junctions = min(config.detection.n_dyn_junc, math.prod(config.grid))
        self.register_buffer("pairs", torch.triu_indices(self._junctions, self._junctions, 1).T.contiguous())

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From bytes [height, width, 3] to segments [segments, 4] in its pixels, and their scores, best first."""
        config = self.model.config
        settings = config.detection
        cached_width = torch.sym_min(image.shape[1], round(ROOM_TO_ZOOM * config.image_width))
        cached_height = torch.sym_min(image.shape[0], round(ROOM_TO_ZOOM * config.image_height))
        pixels = resized(resized(image, cached_width, cached_height), *config.image_size)
        prediction = self.model(pixels[None])

        junction_maps, offsets, line_maps = prediction.stacked_maps()
        peaks = find_peaks(junction_maps, offsets, [self._junctions])
        points = peaks.points[0]  # [junctions, 2]
        is_junction = peaks.is_real[0] & (peaks.scores[0] > settings.eval_junc_thres)
        pairs = self.get_buffer("pairs")
        if 0 < settings.verified_pairs < len(pairs):
            support = pair_support(line_maps, peaks.points, peaks.scores, pairs)[0]
            pairs = pairs[support.where(is_junction[pairs].all(1), -math.inf).topk(settings.verified_pairs).indices]

        logits = self.model.verifier(prediction.line_features, points[pairs][None])
        log_odds = logits + peaks.scores[0].log()[pairs].sum(1)
        best = log_odds.where(is_junction[pairs].all(1), -math.inf).topk(min(settings.n_out_line, len(pairs)))
        is_blank = (pixels == pixels[:1, :1]).all()  # There, the network sees only the edge of its own padding.
        is_kept = (best.values > -math.inf) & ~is_blank
        shares = (points[pairs[best.indices]] / torch.tensor(config.extent)).clamp(0, 1)
        segments = (shares * size_of(image).float()).flatten(1)
        return segments[is_kept], best.values.sigmoid()[is_kept]
