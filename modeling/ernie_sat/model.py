"""The network and its losses. A batch has no padding: each utterance is computed as if it were alone."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from modeling.batch_norm import BatchNorm
from modeling.ernie_sat.config import MAX_PHONES, ErnieSatConfig
from modeling.ernie_sat.conformer import Block, Conformer
from modeling.ernie_sat.sequences import Convolution, Sequences
from modeling.host_values import to_device

TEXT_HEAD = ("text_sfc.", "encoder.text_masking_layer.")
PHONE_TABLES = ("encoder.text_embed.0.weight", "text_sfc.weight", "text_sfc.bias")


@dataclass
class MaskedUtterance:
    speech: torch.Tensor
    """Standardised log-mel, [frames, bins]."""
    phones: torch.Tensor
    durations: torch.Tensor
    masked_frames: torch.Tensor
    masked_phones: torch.Tensor


def pack(utterances: Sequence[MaskedUtterance]) -> dict[str, Any]:
    segments = [torch.arange(1, len(each.phones) + 1) for each in utterances]
    phone_of_frame = torch.repeat_interleave(torch.cat([each.durations for each in utterances]))
    return {
        "frame_counts": [len(each.speech) for each in utterances],
        "phone_counts": [len(each.phones) for each in utterances],
        "speech": torch.cat([each.speech for each in utterances]),
        "phones": torch.cat([each.phones for each in utterances]),
        "masked_frames": torch.cat([each.masked_frames for each in utterances]),
        "masked_phones": torch.cat([each.masked_phones for each in utterances]),
        "phone_of_frame": phone_of_frame,
        "frame_segments": torch.cat(segments)[phone_of_frame],
        "phone_segments": torch.cat(segments),
    }


class MaskVector(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mask_feature = nn.Parameter(torch.randn(1, 1, width) / width**0.5)

    def forward(self, values: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
        return torch.where(masked[:, None], self.mask_feature[0], values.to(self.mask_feature.dtype))


class Encoder(Conformer):
    def __init__(self, config: ErnieSatConfig, vocabulary: int) -> None:
        width, bins = config.hidden_size, config.features.n_mels
        super().__init__(width, config.encoder)
        self.speech_embed = nn.ModuleList([MaskVector(bins), nn.Linear(bins, width), nn.LayerNorm(width)])
        # As upstream, the last row of both tables stays zero.
        self.text_embed = nn.Sequential(nn.Embedding(vocabulary, width, padding_idx=-1))
        self.segment_emb = nn.Embedding(MAX_PHONES + 1, width, padding_idx=-1) if config.segment_embedding else None
        self.text_masking_layer = MaskVector(width) if config.text_masking else None
        self.phones_on_frames = config.phones_on_frames

    def embed(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        mask, linear, norm = self.speech_embed
        speech = self.scaled(norm(linear(mask(batch["speech"], batch["masked_frames"]))).relu())
        text = self.text_embed(batch["phones"])
        text = self.scaled(self.text_masking_layer(text, batch["masked_phones"]) if self.text_masking_layer else text)
        if self.phones_on_frames:
            speech = speech + text.index_select(0, batch["phone_of_frame"])
        if self.segment_emb is None:
            return speech, text
        segments = self.segment_emb(torch.cat([batch["frame_segments"], batch["phone_segments"]]))
        return speech + segments[: len(speech)], text + segments[len(speech) :]


class Postnet(nn.Module):
    def __init__(self, config: ErnieSatConfig) -> None:
        super().__init__()
        bins = config.features.n_mels
        widths = [bins, *[config.postnet_channels] * (config.postnet_layers - 1), bins]
        self.postnet: Any = nn.ModuleList(
            nn.ModuleList([Convolution(inputs, outputs, config.postnet_kernel, bias=False), BatchNorm(outputs)])
            for inputs, outputs in itertools.pairwise(widths)
        )
        self.dropout = nn.Dropout(config.postnet_dropout)

    def forward(self, mel: torch.Tensor, sequences: Sequences) -> torch.Tensor:
        for depth, (convolution, norm) in enumerate(self.postnet, 1):
            mel = norm(convolution(mel, sequences))
            mel = self.dropout(mel if depth == len(self.postnet) else mel.tanh())
        return mel


class ErnieSat(nn.Module):
    def __init__(self, config: ErnieSatConfig, vocabulary: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.encoder = Encoder(config, vocabulary)
        self.decoder = Conformer(width, config.decoder) if config.decoder else None
        self.sfc = nn.Linear(width, config.features.n_mels)
        self.text_sfc = nn.Linear(width, vocabulary) if config.text_masking else None
        self.postnet = Postnet(config) if config.postnet_layers else None
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    module.bias.zero_()
        # These are multiplied by sqrt(width), and would drown the segment embedding and the first block.
        encoder: Any = self.encoder
        for scale in (encoder.speech_embed[2], encoder.text_embed[0], *([encoder.after_norm] if self.decoder else [])):
            scale.weight /= self.sfc.in_features**0.5

    def blocks(self) -> list[nn.Module]:
        """The repeated modules, which are worth compiling."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def recompute_blocks(self) -> None:
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.recompute = True

    def forward(self, batch: dict[str, Any]) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The mel before and after the postnet, and the phones' last states.

        For the padded rows of upstream's batches, `batch["visible"]` marks each one's real frames and phones.
        """
        frame_counts = batch["frame_counts"]
        visible = batch.get("visible")
        speech, text = self.encoder.embed(batch)
        sizes: list[tuple[int, ...]] = list(zip(frame_counts, batch["phone_counts"], strict=True))

        # Each utterance's frames are followed by its phones.
        is_phone = np.tile([False, True], len(sizes)).repeat(np.ravel(sizes))
        places = to_device(np.argsort(is_phone, kind="stable"), speech.device)
        embedded = torch.cat([speech, text])
        states = self.encoder(torch.zeros_like(embedded).index_copy_(0, places, embedded), sizes, visible)
        if self.decoder:
            states = self.decoder(self.decoder.scaled(states), [(sum(pair),) for pair in sizes], visible)
        frame_states, phone_states = states.index_select(0, places).split([len(speech), len(text)])

        mels = [self.sfc(frame_states)]
        if self.postnet:
            mels.append(mels[0] + self.postnet(mels[0], Sequences(frame_counts, states.device)))
        return mels, phone_states

    def losses(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Sums over the masked frames, and over the masked phones, which `batch["scored_phones"]` lists."""
        mels, phone_states = self(batch)
        errors = [((mel.float() - batch["speech"]).abs().sum(1) * batch["masked_frames"]).sum() for mel in mels]
        sums = {"mlm_loss": torch.stack(errors).sum(), "mel_l1": errors[-1] / batch["speech"].shape[1]}
        if self.text_sfc:
            logits = self.text_sfc(phone_states.index_select(0, batch["scored_phones"])).float()
            targets = batch["phones"][batch["scored_phones"]]
            sums["text_mlm_loss"] = nn.functional.cross_entropy(logits, targets, reduction="sum")
            sums["accuracy"] = (logits.argmax(1) == targets).sum()
        return sums
