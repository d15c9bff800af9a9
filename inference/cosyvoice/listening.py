"""Lets a language model that is still training speak prepared rows, for TensorBoard and for the scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from inference.cosyvoice.decoding import Request, generate_many
from inference.cosyvoice.renderer import Renderer
from inference.cosyvoice.scoring import Sentence
from modeling.cosyvoice.flow.sampling import FlowPrompt
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.text_tokenizer import split_instruction

_BATCH_SIZE = 16
_LONGEST_SHARE = 2  # of the recording's length, since an untrained model may never stop


class SampleSynthesizer:
    """The networks are loaded for each call, so that they take no memory while the run trains."""

    def __init__(self, source: CosyVoiceFolder, speakers: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._source = source
        self._parts = Parts.in_folder(source.path)
        self._speakers = speakers
        self._device = device

    @property
    def can_speak(self) -> bool:
        return self._parts.has_flow or self._source.codec is not None

    def speak(self, weights: Mapping[str, torch.Tensor], rows: Sequence[Mapping[str, Any]]) -> list[Sentence]:
        """Each row in its own speaker's voice. A speaker who is not known gets the first voice, and is not scored."""
        spoken_tokens = self._tokens(weights, rows)
        renderer = Renderer.load(self._parts, self._source.codec, self._device)
        first_voice = next(iter(self._speakers.values()), FlowPrompt().speaker)
        sentences = []
        for row, tokens in zip(rows, spoken_tokens, strict=True):
            speaker = self._speakers.get(row.get("speaker") or "")
            (speech,) = renderer.render([[tokens]], FlowPrompt(first_voice if speaker is None else speaker))
            _, text = split_instruction(
                self._source.text_tokenizer.decode(row["text_tokens"], skip_special_tokens=False)
            )
            sentences.append(Sentence(speech, text, speaker))
        return sentences

    def _tokens(self, weights: Mapping[str, torch.Tensor], rows: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        model = CosyVoiceLM.from_weights(self._source.config, weights).to(self._device).eval()
        requests = [
            Request(
                row["text_tokens"],
                torch.Generator().manual_seed(0),
                prompt_text=row.get("instruction_tokens") or (),
                max_tokens=_LONGEST_SHARE * len(row["speech_tokens"]),
            )
            for row in rows
        ]
        batches = [requests[first : first + _BATCH_SIZE] for first in range(0, len(requests), _BATCH_SIZE)]
        return [tokens for batch in batches for tokens in generate_many(model, batch)]
