"""The four other models at their published size, with random weights and made-up data of a realistic shape."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet50

from benchmarks.racing import Side, Work
from benchmarks.works.settings import (
    SEED,
    Settings,
    decoder_operations,
    in_plan_order,
    our_sides,
    prepared_split,
    qwen2_shape,
    write_rows,
)
from modeling.cosyvoice.config import CODES_PER_SECOND, OFFICIAL_CODES
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.model import CosyVoiceLM
from trainyard.shipped import ROOT

_TEXT_TOKENS_PER_SECOND = 3.3
_PHONES_PER_SECOND = 11
_TINY_TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
_TINY = {
    "ernie_sat": {**_TINY_TRANSFORMER, "postnet_channels": 16},
    "graphdoc": {**_TINY_TRANSFORMER, "image_size": 64, "fpn_channels": 16},
    "linenet": {"image_width": 128, "image_height": 128, "fpn_channels": 16, "dim_loi": 8, "dim_fc": 16},
}


def like_ljspeech(count: int, chance: np.random.Generator) -> np.ndarray:
    """Seconds. Its clips last from 1.1 to 10.1, and 6.6 on average."""
    return 1.1 + 9 * chance.beta(2.4, 1.5, count)


def cosyvoice_row(seconds: float, chance: np.random.Generator) -> dict[str, Any]:
    return {
        "text": "".join(chance.choice(list("abcdefgh"), math.ceil(seconds * _TEXT_TOKENS_PER_SECOND))),
        "speech_tokens": chance.integers(OFFICIAL_CODES, size=round(seconds * CODES_PER_SECOND)).tolist(),
    }


def save_cosyvoice(settings: Settings, folder: Path) -> CosyVoiceLM:
    """Its tokenizer reads bytes."""
    source = CosyVoiceFolder.new(8, 1, 1, OFFICIAL_CODES)
    source.config = replace(source.config, backbone=qwen2_shape("0.5B", settings.tiny))
    model = source.build_model()
    folder.mkdir()
    source.export(model.state_dict(), folder)
    return model


def cosyvoice_operations(model: CosyVoiceLM, lengths: list[int], speech_tokens: int) -> float:
    """Each row has one target more than speech tokens: its end."""
    layers = model.backbone.layers
    matrices = sum(weight.numel() for weight in layers.parameters() if weight.ndim == 2)
    operations = decoder_operations(matrices, len(layers), model.llm_decoder.in_features, lengths, sum(lengths), 3)
    return operations + 6 * model.llm_decoder.weight.numel() * (speech_tokens + len(lengths))


def cosyvoice(settings: Settings, folder: Path) -> Work:
    """Each step has clips of like length, as upstream's sorting gives, so that the peer hardly pads."""
    chance, size = np.random.default_rng(SEED), 4 * settings.scale
    sorted_seconds = np.sort(like_ljspeech(max(500, size * settings.steps), chance))
    parts = np.array_split(sorted_seconds, settings.steps)
    parts = [parts[-1]] * settings.warm_up + parts
    rows = [cosyvoice_row(seconds, chance) for part in parts for seconds in part[(len(part) - size) // 2 :][:size]]
    model = save_cosyvoice(settings, folder / "model")
    tokenizer = CosyVoiceFolder.open(folder / "model").text_tokenizer
    encoded = [{**row, "text_tokens": tokenizer.encode(row["text"]).ids} for row in rows]
    for name, content in (("ours", in_plan_order(rows)), ("peer", encoded)):
        write_rows(folder / f"{name}.jsonl", content)

    shared = {"model": folder / "model", "global_batch_size": size}
    sides = [
        *our_sides(
            settings.ours("train_cosyvoice", folder, train_data=folder / "ours.jsonl", bistream_prob=0, **shared)
        ),
        Side("Trainer, upstream's way", settings.peer(None, "cosyvoice_trainer", data=folder / "peer.jsonl", **shared)),
    ]
    timed = encoded[settings.warm_up * size :]
    lengths = [len(row["text_tokens"]) + len(row["speech_tokens"]) + 2 for row in timed]
    operations = cosyvoice_operations(model, lengths, sum(len(row["speech_tokens"]) for row in timed))
    resident = 12 * sum(map(torch.numel, model.parameters()))
    return Work(
        f"CosyVoice2 at full size: {sum(lengths):,} tokens",
        sides,
        settings.warm_up,
        sum(lengths),
        "Tokens",
        operations,
        resident,
        settings.loss_tolerance(),
    )


def _beside_the_plain_form(settings: Settings, folder: Path, name: str, size: int, **flags: Any) -> list[Side]:
    """The published recipe without its downloads, and without dropout, so that the first losses can be compared."""
    recipe = yaml.safe_load((ROOT / f"recipes/{name}/published.yaml").read_text())
    if settings.tiny:
        recipe.update(_TINY[name])
    left_out = ("backbone_weights", "lr_decay_epochs", "dataloader_num_workers")
    (folder / "recipe.yaml").write_text(yaml.safe_dump({key: recipe[key] for key in recipe if key not in left_out}))
    layout = {"global_batch_size": size, "gradient_accumulation_steps": 1}
    python, script, *rest = settings.ours(
        f"train_{name}", folder, config=folder / "recipe.yaml", train_data=folder / "data", **layout, **flags
    )
    plain = [python, ROOT / "benchmarks/peers/plain_forms.py", script, *rest, "--torch_compile=false"]
    return [Side("Trainyard", [python, script, *rest]), Side("the plain form", plain)]


def ernie_sat(settings: Settings, folder: Path) -> Work:
    chance, size, lines = np.random.default_rng(SEED), 8 * settings.scale, []
    (folder / "data").mkdir()
    for index, seconds in enumerate(like_ljspeech(size * settings.all_steps, chance) * 2.5 / 6.6):  # upstream's mean
        durations = 1 + chance.poisson(80 / _PHONES_PER_SECOND - 1, math.ceil(seconds * _PHONES_PER_SECOND))
        soundfile.write(folder / f"data/{index}.wav", chance.normal(0, 0.1, 300 * durations.sum()), 24000)
        lines.append(f"{index}|voice|" + " ".join(f"P{chance.integers(40)} {count}" for count in durations))
    (folder / "data/durations.txt").write_text("\n".join(lines))
    sides = _beside_the_plain_form(settings, folder, "ernie_sat", size, dropout=0)
    lengths = prepared_split(folder).lengths
    frames = sum(lengths[batch].sum() for batch in settings.timed_batches(lengths, size))
    remark = "Padding changes upstream's result, so the first losses only agree roughly."
    return Work(
        f"ERNIE-SAT at the published size: {frames:,} frames",
        sides,
        settings.warm_up,
        frames,
        "Frames",
        loss_tolerance=0.05,
        remark=remark,
    )


def _noise(path: Path, chance: np.random.Generator) -> None:
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(chance.integers(0, 256, (64, 64, 3), np.uint8)).resize((512, 512)).save(path)


def graphdoc(settings: Settings, folder: Path) -> Work:
    chance, size = np.random.default_rng(SEED), 3 * settings.scale
    for index in range(size * settings.all_steps):
        _noise(folder / f"data/{index}.png", chance)
        corners = chance.uniform(0, (420, 490), (round(chance.lognormal(3.75, 0.55)), 2))  # about 50, as in FUNSD
        regions = [{"text": str(corner), "box": [*corner, *corner + chance.uniform(8, (90, 20))]} for corner in corners]
        (folder / f"data/{index}.json").write_text(json.dumps(regions))
    sides = _beside_the_plain_form(settings, folder, "graphdoc", size, dropout=0, sentence_encoder="ngrams")
    return Work(
        "GraphDoc at the published size, pre-training",
        sides,
        settings.warm_up,
        size * settings.steps,
        "Pages",
        loss_tolerance=settings.loss_tolerance(),
    )


def linenet(settings: Settings, folder: Path) -> Work:
    chance, size, records = np.random.default_rng(SEED), 2 * settings.scale, []
    for index in range(size * settings.all_steps):
        _noise(folder / f"data/{index}.png", chance)
        ends = chance.uniform(0, 512, (90, 2))[chance.permutation(np.arange(148) % 90)]  # 74 segments, as in Wireframe
        records.append({"filename": f"{index}.png", "lines": ends.reshape(-1, 4).tolist()})
    (folder / "data/lines.json").write_text(json.dumps(records))
    weights = folder / "resnet50.safetensors"  # with pretrained ones, the norms and the first stage are frozen
    torch.manual_seed(SEED)
    save_file(
        {name: tensor / 3 if "bn3.weight" in name else tensor for name, tensor in resnet50().state_dict().items()},
        weights,
    )
    sides = _beside_the_plain_form(settings, folder, "linenet", size, backbone_weights=weights)
    return Work(
        "LineNet at the published size", sides, settings.warm_up, size * settings.steps, "Images", loss_tolerance=0.01
    )
