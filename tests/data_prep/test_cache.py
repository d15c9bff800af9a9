"""A cache that is private, that cannot be written, or that has lost files, and a tokenizer whose device fails."""

import errno
import json
import os
from pathlib import Path

import pytest
from onnxruntime import InferenceSession

from data_prep.cosyvoice.passes import DataSettings
from data_prep.cosyvoice.prepare import prepare
from data_prep.prepared import read_report
from data_prep.preparing import prepare_once
from modeling.cosyvoice.folder import CosyVoiceFolder
from tests.speech_files import TEXTS, official_folder_with_tokenizer, write_clips
from trainyard.cache_root import cache_root
from trainyard.errors import DataError, ExplainedError, UserError


def prepare_in(cache):
    def write(folder, _watch, _workers):
        (folder / "train.arrow").write_text("rows")
        return {"made": True}

    return prepare_once("toy", {}, write, str(cache), 1)


def permissions(folder):
    return folder.stat().st_mode & 0o777


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINYARD_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "trainyard"


def test_the_default_cache_is_private_even_if_it_was_not(default_cache):
    assert permissions(cache_root(None)) == 0o700
    default_cache.chmod(0o755)
    assert cache_root(None) == default_cache and permissions(default_cache) == 0o700


def test_a_named_cache_is_private_until_the_user_shares_it(tmp_path, monkeypatch):
    cache = prepare_in(tmp_path / "new/cache").parent
    assert permissions(cache) == 0o700
    cache.chmod(0o775)
    prepare_in(cache)
    monkeypatch.setenv("TRAINYARD_CACHE", str(cache))
    assert permissions(cache_root(None)) == 0o775


def test_a_default_cache_that_cannot_be_closed_is_refused(default_cache, monkeypatch):
    def refuse(*_arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    cache_root(None).chmod(0o777)
    monkeypatch.setattr(Path, "chmod", refuse)
    with pytest.raises(UserError, match="cannot be made private"):
        cache_root(None)
    assert cache_root(str(default_cache)) == default_cache


def test_a_read_only_cache_serves_what_it_has_and_explains_the_rest(tmp_path, monkeypatch):
    entry = prepare_in(tmp_path / "filled")

    def refuse(*_arguments, **_keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert prepare_in(tmp_path / "filled") == entry
    with pytest.raises(UserError, match=r"Read-only file system\. Choose another --cache_dir"):
        prepare_in(tmp_path / "empty")


@pytest.mark.parametrize("lost", [["report.json"], ["train.arrow"], ["report.json", ".contents.json"]], ids=str)
def test_an_entry_that_has_lost_a_file_is_made_again(lost, tmp_path):
    entry = prepare_in(tmp_path)
    for name in lost:
        (entry / name).unlink()
    again = prepare_in(tmp_path)
    assert read_report(again)["made"] and (again / "train.arrow").exists()
    assert prepare_in(tmp_path) == again


def test_an_entry_without_a_list_of_its_files_still_serves(tmp_path):
    entry = prepare_in(tmp_path)
    (entry / ".contents.json").unlink()
    assert prepare_in(tmp_path) == entry
    (entry / "report.json").write_text(json.dumps({"made": True})[:-3])
    with pytest.raises(UserError, match="damaged"):
        prepare_in(tmp_path)


@pytest.mark.parametrize(
    ("failure", "kind", "cause"),
    [
        ("bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 1", ExplainedError, "out of memory"),
        ("CUDA failure 2: out of memory ; GPU=0", ExplainedError, "--preprocessing_num_workers"),
        ("CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", ExplainedError, "the GPU failed"),
        ("providers/cuda/math/binary_elementwise_ops.cc: cannot broadcast", DataError, "no usable row"),
    ],
)
def test_a_failing_device_makes_no_bad_rows(failure, kind, cause, tmp_path, monkeypatch):
    for clip, text in zip(write_clips(tmp_path / "corpus"), TEXTS, strict=True):
        clip.with_suffix(".txt").write_text(text, encoding="utf-8")
    model = CosyVoiceFolder.open(official_folder_with_tokenizer(tmp_path / "model"))

    def fail(*_arguments):
        raise RuntimeError(failure)

    monkeypatch.setattr(InferenceSession, "run", fail)
    settings = DataSettings([str(tmp_path / "corpus")], [], eval_ratio=0, skip_bad_rows=True)
    with pytest.raises(ExplainedError, match=cause) as caught:
        prepare(settings, model, str(tmp_path / "cache"), 1)
    assert type(caught.value) is kind
