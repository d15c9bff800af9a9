"""Which names of a model are asked of the hub."""

import pytest

from modeling import model_source
from trainyard.errors import UserError


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    for folder in ("Qwen/mine", "outputs"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_source, "_download", lambda hub_id, *_: f"downloaded {hub_id}")


def test_a_folder_named_like_an_owner_does_not_hide_their_models():
    assert model_source.find_model("Qwen/Qwen3-0.6B", []) == "downloaded Qwen/Qwen3-0.6B"
    assert model_source.find_model("Qwen/mine", []).is_dir()


@pytest.mark.parametrize("name", ["Qwen/final", "Qwen/checkpoint-5", "outputs/tpyo", "./Qwen/Qwen3", "Qwen/a/b"])
def test_a_mistyped_path_is_not_asked_of_the_hub(name):
    with pytest.raises(UserError, match=r"does not exist$"):
        model_source.find_model(name, [])
