"""The doctor's check of released weights: they load strictly, and then speak or give transformers' logits."""

import numpy as np
import torch

from inference.doctor.report import Finding
from inference.loading import load_model
from inference.speech import Synthesizer
from inference.speech_editing import Editor
from inference.text import Generator
from llm_training.probe import agree, choose_forward
from modeling import whisper
from modeling.devices import best_device, on_device
from modeling.llm.forward import pack, plain_head, without_peft
from modeling.llm.stored_weights import unused_names
from modeling.llm.vision import set_attention
from modeling.resampling import sinc_resample
from training.self_check import plain_kernels

NAME = "model"
_MOST_WORD_ERRORS = 0.3


def check_weights(name: str, text: str, asr_model: str, trust_remote_code: bool) -> list[Finding]:
    """Every loader refuses a weight that is missing, or that has another shape."""
    model = load_model(name, None, trust_remote_code)
    if isinstance(model, Synthesizer):
        return [_check_speech(model, text, asr_model)]
    if isinstance(model, Generator):
        return [_check_logits(model, text)]
    if isinstance(model, Editor):  # the others have loaded their weights by now
        model.source.build_model()
    return [Finding(NAME, "ok", "the weights load strictly")]


def _check_speech(synthesizer: Synthesizer, text: str, asr_model: str) -> Finding:
    speech = synthesizer(text)
    samples = sinc_resample(torch.from_numpy(speech.samples), speech.sample_rate, whisper.SAMPLE_RATE)
    (heard,) = whisper.Whisper(whisper.find_whisper(asr_model), best_device()).transcribe([samples])
    error_rate = whisper.word_error_rate([text], [heard.text])
    detail = f'the weights load strictly. Asked for "{text}", they say what Whisper hears as "{heard.text}"'
    figures = {"word_error_rate": error_rate}
    if error_rate <= _MOST_WORD_ERRORS:
        return Finding(NAME, "ok", detail, figures=figures)
    advice = (
        "Listen to what synthesize_cosyvoice.py makes of that text. For a model of another language or of few words, "
        "give the doctor a --text that it knows. If released weights give noise, download them again"
    )
    return Finding(NAME, "failed", detail, advice, figures)


@torch.no_grad()
def _check_logits(generator: Generator, text: str) -> Finding:
    """transformers reads each row alone. Trainyard reads them as it does in training."""
    model = generator.model
    base = without_peft(model)
    skeleton = generator.source.skeleton(model.dtype)
    unused = unused_names(skeleton, generator.source.stored_weights_for(skeleton))
    if unused:
        return Finding(
            NAME, "failed", f"{len(unused)} stored tensor(s) have no place in the model, such as {unused[0]}"
        )

    rows = [np.array(generator.tokenizer.encode(f"{text} " * copies)) for copies in (1, 4, 2)]
    forward, attention = choose_forward(base, None)
    with plain_kernels():
        theirs = torch.cat([model(torch.tensor(row[None], device=model.device)).logits[0, :-1] for row in rows])
    set_attention(base, attention)
    ours, _ = forward.states(model, on_device(pack(rows, [np.ones(len(row), bool) for row in rows]), model.device))
    head = plain_head(model)
    if head and forward.logit_shape:
        ours = forward.logit_shape.apply(head(ours))

    difference = (torch.dist(ours.float(), theirs.float()) / theirs.float().norm()).item()
    detail = f"the weights load strictly, and the logits of training differ from transformers' by {difference:.0e}"
    if agree(ours, theirs, model):
        return Finding(NAME, "ok", detail, figures={"largest_difference": difference})
    return Finding(NAME, "failed", detail, "Train this model with --fast_paths false")
