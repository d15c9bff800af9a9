"""The weights that ERNIE-SAT, GraphDoc and LineNet start from: fetched ahead, checked, and known again on a resume."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torchvision import models

from data_prep.graphdoc.sample import write_forms
from data_prep.linenet.sample import write_scenes
from modeling import exported
from modeling.graphdoc.folder import GraphDocFolder
from modeling.image_backbone import BackboneConfig, ImageBackbone, check_imagenet_file
from modeling.linenet.config import LineNetConfig
from modeling.linenet.folder import LineNetFolder
from tests.hub_stand_in import DatasetHub
from tests.launching import ERNIE_SAT, GRAPHDOC, LINENET, ROOT, run
from tests.tiny_llms import save_model
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored/format-1"
HUB_ID = "team/chats"  # the one repository that the stand-in has
STEPS = {"max_steps": 2, "global_batch_size": 2, "eval_ratio": 0, "report_to": "none"}
PIXELS = {"backbone": "resnet_tiny", "fpn_channels": 8}


def save_backbone(folder, seed=0, architecture="resnet_tiny"):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    body = ImageBackbone(BackboneConfig("resnet_tiny", 8, pretrained=True)).body
    safetensors.torch.save_file(body.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": architecture}))
    return folder


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    write_forms(forms := tmp_path_factory.mktemp("forms"), 1)
    write_scenes(scenes := tmp_path_factory.mktemp("scenes"), 2, seed=1)
    return {
        GRAPHDOC: {"train_data": forms, "image_size": 32, **PIXELS, **STEPS},
        LINENET: {"train_data": scenes, "image_width": 48, "image_height": 48, **PIXELS, **STEPS},
        ERNIE_SAT: {"train_data": STORED / "ernie_sat/data", **STEPS},
    }


@pytest.mark.parametrize(
    ("theirs", "kind", "extra"),
    [
        (models.resnet34, "resnet18", "layer1.2"),
        (models.resnet101, "resnet50", "layer3.10"),
        (models.swin_s, "swin_t", "features.5.10"),
        (models.resnet50, "resnet50", None),
        (models.swin_t, "swin_t", None),
    ],
)
def test_a_deeper_relative_is_refused(theirs, kind, extra, tmp_path):
    with torch.device("meta"):
        names = theirs().state_dict()
    safetensors.torch.save_file({name: torch.zeros(1) for name in names}, tmp_path / "weights.safetensors")
    config = BackboneConfig(kind, 8, stages=2, pretrained=True)
    if extra is None:
        assert check_imagenet_file(config, tmp_path / "weights.safetensors") is None
    else:
        with pytest.raises(UserError, match=f"{kind} has no {extra}"):
            check_imagenet_file(config, tmp_path / "weights.safetensors")


def test_a_relative_with_the_same_tensors_is_refused_unless_the_run_has_begun(settings, tmp_path):
    options = {**settings[LINENET], "backbone_weights": save_backbone(tmp_path / "weights")}
    run(LINENET, tmp_path / "begun", stop_at_step=1, **options)
    save_backbone(tmp_path / "weights", architecture="resnetblur50")
    assert "'resnetblur50', not for resnet_tiny" in run(LINENET, tmp_path / "new", expect=2, **options).console
    assert run(LINENET, tmp_path / "begun", **options).status["state"] == "finished"


@pytest.mark.parametrize(
    ("script", "option"), [(LINENET, "backbone_weights"), (GRAPHDOC, "sentence_encoder")], ids=["backbone", "encoder"]
)
def test_a_resume_refuses_other_frozen_weights(script, option, settings, tmp_path):
    folder = tmp_path / "frozen"
    if option == "backbone_weights":
        save_backbone(folder)
    else:
        save_model(folder, "llama")
    options = {**settings[script], option: folder}
    run(script, tmp_path / "run", stop_at_step=1, **options)

    file = folder / "model.safetensors"
    original = file.read_bytes()
    changed = {name: tensor + 0.01 for name, tensor in safetensors.torch.load(original).items()}
    safetensors.torch.save_file(changed, file, {"format": "pt"})
    refusal = run(script, tmp_path / "run", expect=2, **options).console
    assert f"--{option}" in refusal and "other weights" in refusal
    file.write_bytes(original)
    assert run(script, tmp_path / "run", **options).status["state"] == "finished"


def test_a_model_counts_as_frozen_only_where_a_resume_reads_it_again(tmp_path):
    file = tmp_path / "model.safetensors"
    for pretrained, expected in ((True, {"model": [file]}), (False, {})):
        source = LineNetFolder(LineNetConfig(BackboneConfig("resnet18", 8, pretrained=pretrained)), file)
        assert source.frozen_files() == expected
        skeleton = [*source.skeleton().parameters()]
        assert all(parameter.is_meta for parameter in skeleton)
        assert any(not parameter.requires_grad for parameter in skeleton) == pretrained

    source = GraphDocFolder.open(STORED / "graphdoc/final")
    source.config.backbone = BackboneConfig("swin_t", 8, pretrained=True)
    assert source.frozen_files() == {} and all(parameter.requires_grad for parameter in source.skeleton().parameters())
    source.config.sentence_encoders.append(str(save_model(tmp_path, "llama")))
    assert file in source.frozen_files()["model"]


def use_the_hub_of_the_environment(_rank):
    """The client read its variables when the fork server imported it."""
    from huggingface_hub import constants, hf_api

    constants.ENDPOINT = hf_api.api.endpoint = os.environ["HF_ENDPOINT"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = os.environ["HF_HUB_CACHE"]
    constants.HF_HUB_OFFLINE = os.environ["HF_HUB_OFFLINE"] == "1"


def also_forbid_reading_weights(rank):
    use_the_hub_of_the_environment(rank)
    exported.read_weights = None


@pytest.mark.parametrize(
    ("script", "option", "make"),
    [
        (LINENET, "backbone_weights", save_backbone),
        (GRAPHDOC, "sentence_encoder", lambda folder: save_model(folder, "llama")),
        (ERNIE_SAT, "model", lambda _: STORED / "ernie_sat/final"),
    ],
    ids=["backbone", "encoder", "model"],
)
def test_after_preparing_the_same_command_trains_offline(script, option, make, settings, tmp_path):
    hub = DatasetHub({file.name: file.read_bytes() for file in make(tmp_path / "served").iterdir()})
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    options = {**settings[script], option: HUB_ID, "environment": environment}
    prepared = run(script, tmp_path / "run", prepare_only=True, before=also_forbid_reading_weights, **options)
    assert "Estimated memory" in prepared.console
    hub.shutdown()
    hub.server_close()
    environment["HF_HUB_OFFLINE"] = "1"
    assert run(script, tmp_path / "run", before=use_the_hub_of_the_environment, **options).status["step"] == 2


def test_a_sentence_encoder_asks_for_no_kernels_from_the_hub(tmp_path):
    program = (
        "import sys; from modeling.graphdoc.sentences import SentenceEncoder\n"
        "from transformers import PreTrainedModel\n"
        "PreTrainedModel.set_use_kernels = lambda model, wanted, *rest: print('kernels wanted:', wanted)\n"
        "SentenceEncoder(sys.argv[1:])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    command = [sys.executable, "-c", program, save_model(tmp_path, "llama")]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout == "kernels wanted: False\n"
