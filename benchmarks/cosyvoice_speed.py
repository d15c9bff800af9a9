"""Times synthesis at the published sizes, with random weights: the real-time factor, and the first streamed audio.

python benchmarks/cosyvoice_speed.py --version 2
python benchmarks/cosyvoice_speed.py --version 3 --precision bf16      # on a GPU
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from inference.cosyvoice.decoding import Request, generate_many, stream_tokens
from inference.cosyvoice.flow_sampling import make_mels
from inference.cosyvoice.renderer import Renderer
from modeling.cosyvoice.config import CODES_PER_SECOND, OFFICIAL_BACKBONE, OFFICIAL_TOKENIZERS, CosyVoiceConfig
from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN, MEL_BINS, SAMPLE_RATE, SPEAKER_WIDTH
from modeling.cosyvoice.flow.model import Flow
from modeling.cosyvoice.flow.prompt import FlowPrompt
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.official_parts import published_flow
from modeling.devices import best_device
from modeling.hift.config import HiftConfig
from modeling.hift.files import for_inference
from modeling.hift.generator import Hift
from training.command_line import option, run_command

Result = TypeVar("Result")
PROMPT_TOKENS = 3 * CODES_PER_SECOND
TOKENS_PER_TEXT_TOKEN = 5


@dataclass
class Options:
    version: int = option(2, "CosyVoice 2 or 3", at_least=2, at_most=3)
    seconds: int = option(10, "The length of the speech, after a prompt of three seconds", at_least=2)
    precision: Literal["fp32", "bf16"] = option("fp32", "As for synthesize_cosyvoice.py")
    cuda_graph: bool = option(True, "As for synthesize_cosyvoice.py")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


class Bench:
    def __init__(self, options: Options) -> None:
        version = options.version
        # The least and the most length are equal, so that random weights speak for exactly as long as is asked.
        lengths = (TOKENS_PER_TEXT_TOKEN, TOKENS_PER_TEXT_TOKEN)
        config = CosyVoiceConfig(
            OFFICIAL_BACKBONE, speech_tokenizer=OFFICIAL_TOKENIZERS[version], speech_per_text_token=lengths
        )
        torch.manual_seed(0)
        device = best_device()
        self._model = CosyVoiceLM(config).to(device).eval()
        self._flow = Flow(published_flow(version)).to(device).eval()
        self._renderer = Renderer(self._flow, for_inference(Hift(HiftConfig(causal=version == 3))).to(device))
        prompt_mel = torch.randn(FRAMES_PER_TOKEN * PROMPT_TOKENS, MEL_BINS)
        self._prompt = FlowPrompt(torch.randn(SPEAKER_WIDTH), list(range(PROMPT_TOKENS)), prompt_mel)
        self._cuda_graph = options.cuda_graph

    def _requests(self, seconds: int) -> list[Request]:
        text = range(seconds * CODES_PER_SECOND // TOKENS_PER_TEXT_TOKEN)
        prompt_text = range(PROMPT_TOKENS // TOKENS_PER_TEXT_TOKEN)
        return [Request(text, torch.Generator().manual_seed(0), prompt_text, self._prompt.tokens)]

    def offline(self, seconds: int) -> str:
        tokens, language_time = timed(lambda: generate_many(self._model, self._requests(seconds), self._cuda_graph))
        mels, flow_time = timed(lambda: make_mels(self._flow, tokens, self._prompt))
        speech, vocoder_time = timed(lambda: self._renderer.from_mels(mels))
        length = len(speech.samples) / SAMPLE_RATE
        times = {"language model": language_time, "flow": flow_time, "vocoder": vocoder_time}
        shares = ", ".join(f"{name} {spent / length:.3f}" for name, spent in times.items())
        return f"real-time factor {sum(times.values()) / length:.3f} over {length:.1f} s ({shares})"

    def first_chunk(self, seconds: int) -> str:
        tokens: Iterator[int] = (
            token for _, token in stream_tokens(self._model, self._requests(seconds), self._cuda_graph)
        )
        chunk, spent = timed(lambda: next(self._renderer.stream([tokens], self._prompt)))
        return f"the first streamed {len(chunk) / SAMPLE_RATE:.2f} s came after {1000 * spent:.0f} ms"


def main(options: Options) -> None:
    bench = Bench(options)
    device = best_device()
    with torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16"):
        if device.type == "cuda":  # The first calls load kernels.
            bench.offline(options.seconds)
            bench.first_chunk(options.seconds)
        print(bench.offline(options.seconds), flush=True)
        print(bench.first_chunk(options.seconds))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
