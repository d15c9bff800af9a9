"""Exports and batch jobs replace only what they wrote, and survive a kill."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from data_prep.graphdoc.sample import write_forms
from exporting import output_folder
from exporting.output_folder import FILE_LIST, check_apart, new_export
from scripts import detect_lines, label_documents
from tests.launching import ROOT
from tests.promises import export
from trainyard.errors import UserError
from trainyard.outputs import resuming

STORED = ROOT / "tests/stored/format-1"
OLD = {"config.json": "old", "adapter_model.safetensors": "old", "adapter/a.json": "old", "README.md": "old"}
NEW = {"config.json": "new", "model.safetensors": "new", "README.md": "new"}
MINE = {"Modelfile": "FROM", "my_model.gguf": "gguf", ".git/HEAD": "ref", "evals/notes.txt": "good"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != FILE_LIST)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def export_files(output, files):
    with new_export(output, overwrite=True) as draft:
        write(draft, files)
    return output


def test_an_export_replaces_only_its_own_files(tmp_path):
    out = write(export_files(tmp_path / "out", OLD), {**MINE, "README.md": "edited"})
    (out / "latest").symlink_to("evals")
    (out / ".git/refs").mkdir()
    export_files(out, NEW)
    assert read(out) == {**NEW, **MINE} and not (out / "adapter").exists()
    assert (out / "latest").is_symlink() and (out / ".git/refs").is_dir()
    assert read(tmp_path / "unused-out") == {"README.md": "edited"}
    assert json.loads((out / FILE_LIST).read_text())["files"].keys() == NEW.keys()


def test_a_folder_without_a_list_loses_nothing(tmp_path):
    model = {"config.json": "old", "model-00001-of-00002.safetensors": "old"}
    out = write(tmp_path / "out", {**model, **MINE})
    with pytest.raises(UserError, match="not an earlier export"):
        export_files(out, NEW)
    model["README.md"] = "Trained for 3 steps with Trainyard 0.1.0."
    export_files(write(out, model), NEW)
    assert read(out) == {**NEW, **MINE} and read(tmp_path / "unused-out") == model


def test_a_real_export_twice_and_two_at_once(tmp_path):
    out = write(export(STORED / "linenet/final", output=tmp_path / "out"), MINE)
    with new_export(out, overwrite=True) as draft:
        with pytest.raises(UserError, match="another command"):
            export(STORED / "linenet/final", output=out, overwrite=True)
        write(draft, NEW)
    assert read(out) == {**NEW, **MINE} and list(tmp_path.iterdir()) == [out]


def is_killed_at(count, work):
    """Runs `work` in a child that dies before the `count`-th change of a name."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    changes = itertools.count()

    def dying(change):
        return lambda *given, **named: os._exit(9) if next(changes) == count else change(*given, **named)

    try:
        for name in ("rename", "replace", "link", "unlink", "rmdir"):
            setattr(os, name, dying(getattr(os, name)))
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_killed_export_leaves_a_whole_model_and_the_users_files(can_swap, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if not can_swap:
        monkeypatch.setattr(output_folder.ctypes, "CDLL", lambda _: None)
    old, new, mine = {"llm.pt": "old"}, {"flow.pt": "new"}, {"Modelfile": "FROM"}
    for count in itertools.count():
        out = write(export_files(tmp_path / str(count) / "out", old), mine)
        if not is_killed_at(count, lambda out=out: export_files(out, new)):
            break
        if can_swap or out.exists():
            assert read(out) in (old | mine, new | mine)
        assert read(export_files(out, new)) == new | mine
        assert list(out.parent.iterdir()) == [out]
    assert count > 5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_job_that_is_killed_at_any_moment_knows_its_files(tmp_path):
    def job(out):
        with resuming(out, {}, overwrite=False, is_folder=True) as progress:
            for name in "ab":
                progress.check_free(out / name)
                with progress.writing(out / name) as draft:
                    draft.write_text(name)

    for count in range(4):
        assert is_killed_at(count, lambda count=count: job(tmp_path / str(count)))
        job(tmp_path / str(count))
        assert [(tmp_path / str(count) / name).read_text() for name in "ab"] == ["a", "b"]


def test_no_export_lies_over_a_model_that_its_source_needs(tmp_path):
    def adapter_on(base):
        return {"adapter_config.json": json.dumps({"base_model_name_or_path": str(base)})}

    write(tmp_path / "store", {"model.safetensors": ""})
    write(tmp_path / "models/base", {"config.json": ""})
    (tmp_path / "models/base/model.safetensors").symlink_to(tmp_path / "store/model.safetensors")
    (tmp_path / "link").symlink_to(tmp_path / "models/base")
    write(tmp_path / "first", adapter_on(tmp_path / "link"))
    write(tmp_path / "second", adapter_on(tmp_path / "first"))
    run = {"run.json": "{}", "config.yaml": f"model: {tmp_path}/second", "checkpoint-1/checkpoint.json": "{}"}
    write(tmp_path / "run", {**run, "final/config.json": ""})
    for source in ("second", "run/checkpoint-1", "run/final"):
        for output in ("first", "models", "models/base", "models/base/merged", "store", "run/final"):
            with pytest.raises(UserError, match="would change"):
                check_apart(tmp_path / output, [tmp_path / source])
        check_apart(tmp_path / "run/shipped", [tmp_path / source])


def test_pages_of_a_tiff_are_not_passed_over(tmp_path, capsys):
    page = Image.new("RGB", (20, 20))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page])
    with pytest.raises(UserError, match="could not be read"):
        detect_lines.main(detect_lines.Options(str(STORED / "linenet/final"), str(tmp_path), str(tmp_path / "out")))
    assert "several pages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "kind", "setting"),
    [(detect_lines, "linenet", {"threshold": 0.1}), (label_documents, "graphdoc", {"box_units": "pixels"})],
)
def test_a_folder_of_pictures_goes_on_and_keeps_corrections(script, kind, setting, tmp_path, monkeypatch):
    write_forms(tmp_path / "forms", 3)
    pictures = shutil.copytree(tmp_path / "forms/ticket", tmp_path / "pictures")
    out = pictures / "out"
    saved = []
    save = Image.Image.save

    def noting(image, path, *others):
        saved.append(path)
        if len(saved) == 2:
            raise KeyboardInterrupt
        save(image, path, *others)

    def command(**options):
        script.main(script.Options(str(STORED / kind / "final"), str(pictures), output=str(out), **options))

    monkeypatch.setattr(Image.Image, "save", noting)
    with pytest.raises(KeyboardInterrupt):
        command()
    corrected = (out / "000.json").read_text() + "\n"
    write(out, {"000.json": corrected})
    with pytest.raises(UserError, match=f"differs in --{next(iter(setting))}"):
        command(**setting)
    mine = Path(shutil.copy(out / "000.json", out / "002.json"))
    with pytest.raises(UserError, match=r"002\.json exists"):
        command()
    mine.unlink()
    command()
    assert len(saved) == 4 and len(list(out.iterdir())) == 6 and (out / "000.json").read_text() == corrected
