"""One use of each dependency. test_floors.py runs this file with the lowest versions, in a process of its own."""

import importlib.metadata
import multiprocessing
import os
import runpy
import sys

import av
import numpy as np
import peft
import pytest
import soundfile
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

import trainyard
from data_prep.cosyvoice.passes import DataSettings
from data_prep.cosyvoice.prepare import prepare
from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.english import EnglishLexicon
from data_prep.graphdoc import pdf
from data_prep.llm.answer_checking import is_right
from data_prep.prepared import read_report
from data_prep.speech.audio import Clip
from inference.text_scores import rouge_l
from modeling.cosyvoice.folder import CosyVoiceFolder
from tests.deployment.pins import pins
from tests.launching import EXPORT, LINENET, LLM, ROOT, RunFolder, flags
from tests.speech_files import TEXTS, official_folder_with_tokenizer, tone, write_clips
from tests.tiny_llms import save_model, uneven_chats, write_rows

STORED = ROOT / "tests/stored/format-1"
TOKENS = torch.arange(3, 30)[None]


def run(script, **options):
    """In a fork, so that the libraries are imported once."""

    def main():
        sys.argv = [str(script), *flags(**options)]
        runpy.run_path(str(script), run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_the_floors_are_in_use():
    floors = pins("requirements-floors.txt")
    assert {name: importlib.metadata.version(name) for name in floors} == floors
    assert os.environ["PYTHONPATH"].startswith(peft.__path__[0].removesuffix("/peft"))


def test_adapters_reach_mixtrals_experts_and_merge(tmp_path):
    base = save_model(tmp_path / "base", "mixtral")
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats())
    run(LLM, model=base, train_data=rows, max_steps=2, learning_rate=0.01, output_dir=tmp_path / "run")
    run(EXPORT, model=tmp_path / "run/final", merge_lora=True, output=tmp_path / "merged")
    start, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "merged"))
    experts = [name for name in start.state_dict() if ".experts." in name]
    assert experts and not any(torch.equal(start.state_dict()[name], merged.state_dict()[name]) for name in experts)
    adapted = peft.PeftModel.from_pretrained(start, tmp_path / "run/final")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert isinstance(trainyard.load(tmp_path / "merged")("Hi.", max_new_tokens=2), str)


def test_a_quantized_model_trains(tmp_path):
    base = save_model(tmp_path / "base", hidden_size=64, intermediate_size=64)
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats())
    run(LLM, model=base, train_data=rows, quant_bits=4, max_steps=1, report_to="none", output_dir=tmp_path / "run")
    assert RunFolder(tmp_path / "run").series("grad_norm")[1] > 0


def test_linenet_trains_and_detects(tmp_path):
    stored = STORED / "linenet"
    run(LINENET, model=stored / "final", train_data=stored / "data", max_steps=1, output_dir=tmp_path)
    assert trainyard.load(tmp_path / "final")(min(stored.glob("data/images/*")), threshold=0)["segments"]


def test_onnx_runtime_makes_speech_tokens(tmp_path):
    model = CosyVoiceFolder.open(official_folder_with_tokenizer(tmp_path / "model"))
    for clip, text in zip(write_clips(tmp_path / "corpus"), TEXTS, strict=True):
        clip.with_suffix(".txt").write_text(text, encoding="utf-8")
    settings = DataSettings([str(tmp_path / "corpus")], [], eval_ratio=0)
    assert read_report(prepare(settings, model, None, 1))["train"]["rows_kept"] == len(TEXTS)


def test_audio_is_decoded_and_resampled(tmp_path):
    samples = tone(220, seconds=1, rate=48000).astype(np.float32)
    soundfile.write(tmp_path / "a.mp3", samples, 48000)
    with av.open(str(tmp_path / "a.m4a"), "w") as container:
        stream = container.add_stream("aac", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = 48000
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    for name in ("a.mp3", "a.m4a"):
        part = Clip(tmp_path / name, 0.25, 0.75).read(16000)
        assert len(part) == 8000 and part.std().item() == pytest.approx(samples.std(), rel=0.1)


def test_a_pdf_is_drawn(tmp_path):
    Image.new("RGB", (72, 144), "white").save(tmp_path / "a.pdf")
    assert pdf.render(tmp_path / "a.pdf", 0, 144).size == (144, 288)


def test_texts_are_scored_spelled_and_looked_up():
    assert is_right(r"\boxed{\frac{\sqrt{8}}{2}}", r"\sqrt{2}")
    assert rouge_l("a b c d", ["a b x y"]) == pytest.approx(0.5)
    aligner = Aligner(lexicon_class=EnglishLexicon)
    assert aligner.lexicon.words("gate 12") == ["gate", "twelve"]
    assert aligner._decoder().lookup_word("gate") == "G EY T"
