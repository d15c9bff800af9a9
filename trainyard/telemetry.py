"""Switches off what the libraries would report to their makers. A variable that the user has set wins."""

import os
import sys

_HUB = "HF_HUB_DISABLE_TELEMETRY"
_ONNX_RUNTIME = "ORT_DISABLE_TELEMETRY"
_DOWNLOAD_COUNTS = "HF_UPDATE_DOWNLOAD_COUNTS"
OFF = {
    _HUB: "1",
    _ONNX_RUNTIME: "1",
    _DOWNLOAD_COUNTS: "0",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def switch_off() -> None:
    unset = {name: value for name, value in OFF.items() if not os.environ.get(name)}
    os.environ.update(unset)
    # These read their variable once, and the user's program may have imported them before Trainyard.
    if _HUB in unset and (hub := sys.modules.get("huggingface_hub.constants")):
        vars(hub)[_HUB] = True
    if _DOWNLOAD_COUNTS in unset and (datasets := sys.modules.get("datasets.config")):
        vars(datasets)[_DOWNLOAD_COUNTS] = False
    if _ONNX_RUNTIME in unset and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()
