"""The pieces that every reader shares: lines of text, warnings, and what lies in a folder."""

import bz2
import gzip
import io
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import data_warnings, tables
from data_prep.data_warnings import Warnings, collecting_warnings, warn
from data_prep.folders import warn_of_unused_files
from data_prep.rows import LeftOut
from trainyard import text_files
from trainyard.errors import UserError
from trainyard.text_files import NOT_UTF8, numbered_lines, read_text

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".ZST": lambda content: pa.compress(content, "zstd", asbytes=True),
}
MARKS = {"utf-8": "", "utf-8-sig": "", "utf-16-le": "\ufeff", "utf-16-be": "\ufeff"}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("a é你😀\r\n\u2028", min_size=1), st.sampled_from(list(MARKS)), st.sampled_from(list(PACKERS)))
def test_lines_are_those_that_python_reads(tmp_path_factory, text, encoding, suffix):
    path = tmp_path_factory.getbasetemp() / f"lines.txt{suffix}"
    path.write_bytes(PACKERS[suffix]((MARKS[encoding] + text).encode(encoding)))
    expected = [line.rstrip("\n") for line in io.StringIO(text, newline=None)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_CHUNK_BYTES", 3)  # so that characters and line endings are torn apart
        assert list(numbered_lines(path)) == list(enumerate(expected, 1))


@pytest.mark.parametrize("suffix", [".gz", ".ZST"])
def test_packed_files_may_be_joined_but_not_cut(suffix, tmp_path):
    path = tmp_path / f"rows.txt{suffix}"
    path.write_bytes(PACKERS[suffix](b"one\n") + PACKERS[suffix](b"two\n"))
    assert read_text(path) == "one\ntwo"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UserError, match="cannot be unpacked"):
        read_text(path)


def test_bytes_that_are_not_text_are_named_by_line(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_bytes("one\ncafé\nthree".encode("cp1252"))
    assert list(tables.checked_lines(path)) == [(1, "one"), LeftOut(f"{path}:2", NOT_UTF8), (3, "three")]
    with pytest.raises(UserError, match=r"rows\.txt:2: not UTF-8"):
        read_text(path)


def test_warnings_are_merged_and_bounded():
    with collecting_warnings() as worker:
        for line in range(1, 1001):
            warn(f"a.csv:{line}", "the same")
            warn("a.csv", f"number {line}")
    merged = Warnings()
    merged.extend(worker.as_list())
    merged.extend(worker.as_list())
    first, *others = merged.as_list()
    assert first == {"message": "the same", "count": 2000, "places": [f"a.csv:{line}" for line in range(1, 101)]}
    assert len(others) == data_warnings.MAX_MESSAGES
    assert sum(warning["count"] for warning in others) == 2000


def test_unused_files_are_reported():
    root = Path("/data")
    used = [root / "a.json"]
    with collecting_warnings() as warnings:
        warn_of_unused_files([*used, root / "README.md", root / "more.xlsx"], used)
    (unused,) = warnings.as_list()
    assert unused["places"] == [str(root / "more.xlsx")]
