"""Reads the shapes of the flow and the vocoder from the official YAML, once its references are resolved."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from modeling.cosyvoice.flow.config import (
    COSYVOICE3,
    FRAMES_PER_TOKEN,
    LOOKAHEAD_TOKENS,
    MEL_BINS,
    SAMPLE_RATE,
    SPEAKER_WIDTH,
    FlowConfig,
)
from modeling.exported import as_tuples
from modeling.hift.config import HiftConfig
from trainyard.errors import UserError

Settings = Mapping[str, Any]
_FIXED = {
    "output_size": MEL_BINS,
    "spk_embed_dim": SPEAKER_WIDTH,
    "token_mel_ratio": FRAMES_PER_TOKEN,
    "pre_lookahead_len": LOOKAHEAD_TOKENS,
}


def published_flow(version: int) -> FlowConfig:
    return COSYVOICE3 if version == 3 else FlowConfig()


def highest_frequency(settings: Settings, version: int) -> float | None:
    """Where the mel that passes from the flow to the vocoder ends."""
    return settings.get("feat_extractor", {}).get("fmax", published_flow(version).highest_frequency)


def flow_config(settings: Settings, version: int) -> FlowConfig:
    flow = settings["flow"]
    for name, value in _FIXED.items():
        if flow.get(name, value) != value:
            raise UserError(f"--model: the YAML's flow has {name}: {flow[name]}, and only {value} is supported")
    estimator = flow["decoder"]["estimator"]
    matching = flow["decoder"]["cfm_params"]["content"]
    shared = replace(
        published_flow(version),
        speech_token_size=flow["vocab_size"],
        token_width=flow["input_size"],
        highest_frequency=highest_frequency(settings, version),
        sigma_min=float(matching["sigma_min"]),  # PyYAML reads 1e-06 as text.
        guidance_dropout=matching["training_cfg_rate"],
        guidance=matching["inference_cfg_rate"],
    )
    if version == 3:
        return replace(
            shared,
            chunk_tokens=estimator["static_chunk_size"] // FRAMES_PER_TOKEN,
            lookahead_width=flow["pre_lookahead_layer"]["channels"],
            width=estimator["dim"],
            heads=estimator["heads"],
            head_width=estimator["dim_head"],
            feed_forward_multiple=estimator["ff_mult"],
            depth=estimator["depth"],
        )
    encoder = flow["encoder"]
    return replace(
        shared,
        chunk_tokens=encoder.get("static_chunk_size") or shared.chunk_tokens,  # Early folders do not name it.
        lookahead_width=encoder["output_size"],
        encoder_heads=encoder["attention_heads"],
        encoder_feed_forward=encoder["linear_units"],
        encoder_blocks=encoder["num_blocks"],
        width=estimator["channels"][0],
        heads=estimator["num_heads"],
        head_width=estimator["attention_head_dim"],
        depth=estimator["num_mid_blocks"],
        blocks_per_stage=estimator["n_blocks"],
    )


def vocoder_config(settings: Settings, version: int) -> HiftConfig:
    hift = settings["hift"]
    given = {**hift, **hift["istft_params"], "f0_channels": hift["f0_predictor"]["cond_channels"]}
    known = {field.name: as_tuples(given[field.name]) for field in fields(HiftConfig) if field.name in given}
    config = HiftConfig(**{**known, "causal": version == 3})
    if config.sampling_rate != SAMPLE_RATE:
        raise UserError(f"--model: the YAML's vocoder runs at {config.sampling_rate} Hz, and not at {SAMPLE_RATE}")
    return config
