"""The network. A batch has no padding: each utterance is computed as if it were alone."""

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
    """Phone ids, [phones]."""
    durations: torch.Tensor
    """[phones]: the number of frames of each."""
    masked_frames: torch.Tensor
    """[frames]: True where the model does not get the frame."""
    masked_phones: torch.Tensor
    """[phones]: True where the model does not get the phone."""


def pack(utterances: Sequence[MaskedUtterance]) -> dict[str, Any]:
    """Lays the utterances end to end. A phone and its frames share a segment id, which counts from 1 in each."""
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
        width = config.hidden_size
        bins = config.features.n_mels
        super().__init__(width, config.encoder)
        self.speech_embed = nn.ModuleList([MaskVector(bins), nn.Linear(bins, width), nn.LayerNorm(width)])
        # As upstream, the last row of both tables stays zero.
        self.text_embed = nn.Sequential(nn.Embedding(vocabulary, width, padding_idx=-1))
        self.segment_emb = nn.Embedding(MAX_PHONES + 1, width, padding_idx=-1) if config.segment_embedding else None
        self.text_masking_layer = MaskVector(width) if config.text_masking else None
        self.phones_on_frames = config.phones_on_frames

    def embed(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the frames as [frames, width] and the phones as [phones, width], with the masked ones hidden."""
        mask, linear, norm = self.speech_embed
        speech = mask(batch["speech"], batch["masked_frames"])
        speech = self.scaled(norm(linear(speech)).relu())

        text = self.text_embed(batch["phones"])
        if self.text_masking_layer:
            text = self.text_masking_layer(text, batch["masked_phones"])
        text = self.scaled(text)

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
            if depth < len(self.postnet):
                mel = mel.tanh()
            mel = self.dropout(mel)
        return mel


class ErnieSat(nn.Module):
    """A conformer over an utterance's frames and phones together, with a postnet on the mel that it predicts."""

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
        scaled_later = [encoder.speech_embed[2], encoder.text_embed[0]]
        if self.decoder:
            scaled_later.append(encoder.after_norm)
        for layer in scaled_later:
            layer.weight /= self.sfc.in_features**0.5

    def blocks(self) -> list[nn.Module]:
        """The repeated modules, which are worth compiling."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def recompute_blocks(self) -> None:
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.recompute = True

    def forward(self, batch: dict[str, Any]) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Gives the mel before and after the postnet, each [frames, bins], and the phones' states, [phones, width].

        For the padded rows of upstream's batches, `batch["visible"]` marks each one's real frames and phones.
        """
        frame_counts = batch["frame_counts"]
        visible = batch.get("visible")
        speech, text = self.encoder.embed(batch)
        part_lengths: list[tuple[int, ...]] = list(zip(frame_counts, batch["phone_counts"], strict=True))

        # The batch has all frames and then all phones. In a sequence, each utterance's frames come before its phones.
        is_phone = np.tile([False, True], len(part_lengths)).repeat(np.ravel(part_lengths))
        places = to_device(np.argsort(is_phone, kind="stable"), speech.device)  # [frames + phones]
        embedded = torch.cat([speech, text])
        states = torch.zeros_like(embedded).index_copy_(0, places, embedded)  # [frames + phones, width]

        states = self.encoder(states, part_lengths, visible)
        if self.decoder:
            whole_lengths = [(sum(lengths),) for lengths in part_lengths]
            states = self.decoder(self.decoder.scaled(states), whole_lengths, visible)
        frame_states, phone_states = states.index_select(0, places).split([len(speech), len(text)])

        coarse_mel = self.sfc(frame_states)
        if not self.postnet:
            return [coarse_mel], phone_states
        refined_mel = coarse_mel + self.postnet(coarse_mel, Sequences(frame_counts, states.device))
        return [coarse_mel, refined_mel], phone_states

    def phone_logits(self, phone_states: torch.Tensor, scored_phones: torch.Tensor) -> torch.Tensor:
        """[scored phones, vocabulary], for the phones whose indices are given. It needs `text_masking`."""
        assert self.text_sfc is not None
        return self.text_sfc(phone_states.index_select(0, scored_phones)).float()
