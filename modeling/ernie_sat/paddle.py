"""Reads upstream's snapshots and configs without Paddle."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from modeling.ernie_sat.config import ErnieSatConfig, Features, Stack
from trainyard.errors import UserError
from trainyard.text_files import read_text

SUFFIXES = (".pdz", ".pdparams")
_ALLOWED = {
    ("builtins", "tuple"),
    ("__builtin__", "tuple"),
    ("_codecs", "encode"),  # how protocol 2 writes bytes
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}
_ONLY_CHOICES = {
    "positionwise_layer_type": "conv1d",
    "use_cnn_module": True,
    "macaron_style": True,
    "normalize_before": True,
    "activation_type": "swish",
    "pos_enc_layer_type": "legacy_rel_pos",
    "selfattention_layer_type": "legacy_rel_selfattn",
    "pre_speech_layer": 0,
}
_CHOICES: dict[str, list[Any]] = {
    **{f"{side}_{key}": [value] for side in ("enc", "dec") for key, value in _ONLY_CHOICES.items()},
    "encoder_type": ["conformer"],
    "decoder_type": ["conformer", "no_decoder"],
    "enc_input_layer": ["sega_mlm", "mlm"],
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which a file of arrays has no need for")
        if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            module = module.replace("numpy.core", "numpy._core")
        return super().find_class(module, name)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            stored = _ArraysOnly(file, encoding="latin1").load()
        parameters = stored.get("main_params", stored)
        arrays = {name: value[1] if isinstance(value, tuple) else value for name, value in parameters.items()}
        tensors = {name: torch.tensor(value).float() for name, value in arrays.items() if not name.endswith("@@")}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"--model: {path} is not a Paddle snapshot: {error}") from None
    weights = {}
    for name, tensor in tensors.items():
        name = name.removeprefix("model.").replace("._mean", ".running_mean").replace("._variance", ".running_var")
        if name in ("encoder.text_embed.0.weight", "encoder.segment_emb.weight"):
            tensor[-1] = 0  # Paddle zeroes it at each lookup
        elif name.endswith(".weight") and tensor.ndim == 2:
            tensor = tensor.T.contiguous()
        weights[name] = tensor
    return weights


def read_config(path: Path) -> ErnieSatConfig:
    try:
        stored = yaml.safe_load(read_text(path))
        model = stored["model"]
        for key, choices in _CHOICES.items():
            if model.get(key, choices[0]) not in choices:
                raise UserError(
                    f"{path}: {key} is {model[key]}, and only {' or '.join(map(str, choices))} is supported"
                )
        if stored.get("window", "hann") != "hann":
            raise UserError(f"{path}: window is {stored['window']}, and only hann is supported")
        spectrum = (stored["fs"], stored["n_fft"], stored["n_shift"], stored["win_length"] or stored["n_fft"])
        return ErnieSatConfig(
            Features(*spectrum, stored["n_mels"], stored["fmin"] or 0, stored["fmax"] or stored["fs"] / 2),
            hidden_size=model["enc_attention_dim"],
            encoder=_stack(model, "enc", model["enc_attention_dropout_rate"]),
            # Upstream never passes the decoder's attention dropout on.
            decoder=None if model.get("decoder_type") == "no_decoder" else _stack(model, "dec", 0.0),
            segment_embedding=model.get("enc_input_layer") != "mlm",
            postnet_layers=model["postnet_layers"],
            postnet_channels=model["postnet_chans"],
            postnet_kernel=model["postnet_filts"],
            text_masking=bool(model.get("text_masking")),
        )
    except KeyError as error:
        raise UserError(f"{path} lacks {error}") from None
    except (yaml.YAMLError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not an ERNIE-SAT config: {error}") from None


def _stack(model: dict[str, Any], side: str, attention_dropout: float) -> Stack:
    names = {
        "blocks": "num_blocks",
        "heads": "attention_heads",
        "feed_forward_size": "linear_units",
        "feed_forward_kernel": "positionwise_conv_kernel_size",
        "convolution_kernel": "cnn_module_kernel",
        "dropout": "dropout_rate",
        "positional_dropout": "positional_dropout_rate",
    }
    values = {ours: model[f"{side}_{theirs}"] for ours, theirs in names.items()}
    return Stack(**values, attention_dropout=attention_dropout)
