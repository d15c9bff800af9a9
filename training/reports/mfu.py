"""Model FLOPs utilisation: the arithmetic that the model needs, as a share of what the GPUs could do."""

import re

import torch

# The makers' dense 16-bit figures, in TFLOP/s. The first pattern that matches the device's name counts.
_PEAK_TFLOPS = {
    r"H100 NVL|H200 NVL": 835,
    r"H100 PCIe|H800 PCIe": 756,
    r"H100|H200|H800": 989,
    r"GB200": 2500,
    r"B200": 2250,
    r"A100\b|A800": 312,
    r"L40S": 362,
    r"L40\b": 181,
    r"L4\b": 121,
    r"A40\b": 150,
    r"A10\b": 125,
    r"RTX 4090$": 165,
    r"RTX 3090$": 71,
    r"\bT4\b": 65,
}


def peak_flops(device: torch.device, precision: str | None) -> float | None:
    """Per second, or None where it is not known: on a CPU, on other cards, and in fp32."""
    if device.type != "cuda" or precision == "fp32":
        return None
    return peak_flops_of(torch.cuda.get_device_name(device))


def peak_flops_of(device_name: str) -> float | None:
    if "MIG" in device_name:  # only a slice of the card
        return None
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(pattern, device_name):
            return tflops * 1e12
    return None
