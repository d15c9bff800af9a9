"""Whatever a file of text data holds is trained as it was written, or reported."""

import csv
import gzip
import json
import random

import pytest

from tests.llm_files import Prepared
from trainyard.errors import DataError

QUESTION = {"role": "user", "content": "Q"}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def warned_places(report):
    return {place for warning in report["warnings"] for place in warning["places"]}


def trained_parts(data):
    return [part.partition("<|im_end|>")[0] for text in data.marked for part in text.split("«")[1:]]


def random_line(suffix, number, generator):
    """A line that is sound, blank or faulty."""
    if suffix == ".txt":
        return generator.choice([f"line {number}", f"line {number}", "", "  "])
    if suffix == ".csv":
        return generator.choice([f"q{number},a", f'"q, {number}",a', "", f"q{number},", f"q{number},a,more"])
    sound = {"query": f"q{number}", "response": "a"}
    rows = [sound, sound, {**sound, "mood": "calm"}, {**sound, "response": ""}, {"mood": "calm"}, [1, 2]]
    return generator.choice([*map(json.dumps, rows), "", "{broken"])


@pytest.mark.parametrize("seed", range(10))
def test_every_line_and_file_is_an_example_blank_or_in_the_report(seed, tmp_path):
    generator = random.Random(seed)
    expected = set()
    openings = {".jsonl": ['{"query": "q", "response": "a"}'], ".csv": ["query,response", "q,a"], ".txt": ["line"]}
    for suffix, opening in openings.items():
        path = tmp_path / f"rows{suffix}"
        lines = [*opening, *(random_line(suffix, number, generator) for number in range(generator.randrange(30)))]
        ending = generator.choice(["\n", "\r\n"])
        path.write_bytes(ending.join(lines).encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))
        filled = [number for number, line in enumerate(lines, 1) if line.strip()]
        expected |= {f"{path}:{number}" for number in filled if number >= len(opening)}
    (tmp_path / "notes.docx").write_bytes(b"PK")

    data = Prepared(tmp_path, skip_bad_rows=True)
    kept = [row["id"] for row in data.train]
    left_out = [row["place"] for row in data.report["train"]["left_out"]]
    assert sorted(kept + left_out) == sorted(expected)
    assert str(tmp_path / "notes.docx") in warned_places(data.report)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss_weight": 0.0}, {"masked": True}])
def test_a_turn_that_is_marked_so_is_not_trained(mark, prepared):
    data = prepared({"messages": [QUESTION, answer("wrong", **mark), QUESTION, answer("right")]})
    assert trained_parts(data) == ["right"]


def test_turns_need_not_alternate(prepared):
    data = prepared({"messages": [answer("greeting"), QUESTION, QUESTION, answer("one"), answer("two")]})
    assert trained_parts(data) == ["one", "two"]


def test_values_are_trained_as_they_were_typed(tmp_path):
    written = ["1.50", "1e3", '{"stop": "Zürich", "fare": 2.50}', '[{"text": "Comet", "type": "TRAIN"}]']
    lines = "".join(f'{{"query": "Q", "output": {value}}}\n' for value in written)
    path = tmp_path / "rows.jsonl.gz"
    path.write_bytes(gzip.compress(lines.encode()))
    assert trained_parts(Prepared(path)) == written


def test_a_list_of_texts_needs_a_decision(prepared):
    row = {"query": "Q", "output": ["a", "b"]}
    with pytest.raises(DataError, match="--columns output=json_answer"):
        prepared(row)
    assert trained_parts(prepared(row, columns=["output=json_answer"])) == ['["a", "b"]']


def test_a_row_that_repeats_a_columns_name_is_data(tmp_path):
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["text"], ["first"], ["Text"], ["last"]])
    assert Prepared(path).report["train"]["rows_kept"] == 3


def test_a_column_of_reasoning_is_trained(prepared):
    row = {"query": "Q", "reasoning_content": "Add them.", "response": "Four."}
    (trained,) = trained_parts(prepared(row, template="chatml"))
    assert "Add them." in trained and trained.endswith("Four.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "T", "output": "A"}, "--columns text=query"),
        ({"question": "Q", "passage": "P", "answer": "A"}, "--columns passage=input"),
        ({"question": "Q", "text": "It is A.", "answer": "A"}, "--columns text=input"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, "`choices` looks like an input.* Write it into"),
        ({"messages": [QUESTION, answer("A")], "context": "C"}, "`context` looks like an input.* Write it into"),
        ({"query": "Q", "cot": "Hm.", "response": "A"}, "--columns cot=reasoning"),
        ({"query": "<image>Q", "response": "A", "images": ["a.png"]}, "only text is trained on"),
        ({"messages": [QUESTION, answer("A", train_detail=[{"end": 1}])]}, "cannot be honoured"),
    ],
)
def test_what_would_change_the_training_stops_it(row, message, prepared):
    with pytest.raises(DataError, match=message):
        prepared(row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "I", "output": "A", "text": "I A"}, "the column `text` is not used"),
        ({"messages": [QUESTION, answer("A", mood="calm")]}, "the key `mood`"),
    ],
)
def test_what_is_passed_over_is_a_warning(row, message, prepared, tmp_path):
    (warning,) = prepared(row).report["warnings"]
    assert message in warning["message"]
    assert warning["places"] == [f"{tmp_path}/rows.jsonl:1"]


def test_an_input_may_be_shown_ignored_or_part_of_the_prompt_already(prepared):
    row = {"question": "Q", "passage": "P", "answer": "A"}
    assert "user\nQ\nP<" in prepared(row, columns=["passage=input"]).marked[0]
    assert "user\nQ<" in prepared(row, columns=["passage=_"]).marked[0]
    assert prepared({"question": "x or y?", "choices": ["x", "y"], "answer": "A"}).train


def test_doubtful_rows_stay_out_unless_they_are_asked_for(prepared):
    doubtful = [("Q", "I am {{name}}."), ("Q", "nan"), ("{question}", "A"), ("<image>Q", "A")]
    sound = [("How do I greet in Jinja?", "Write `Hi {{ name }}`."), ("Which set has only x?", "{x}")]
    rows = [{"query": query, "response": response} for query, response in doubtful + sound]
    left_out = prepared(*rows).report["train"]["left_out"]
    assert [(row["place"][-1], row["kind"]) for row in left_out] == [(line, "filtered") for line in "1234"]
    assert len(prepared(*rows, keeps_doubtful_rows=True).train) == 6


def test_a_folder_of_mostly_unreadable_documents_stops(tmp_path):
    (tmp_path / "a.txt").write_text("one line")
    for name in "bcde":
        (tmp_path / f"{name}.pdf").write_bytes(b"%PDF")
    with pytest.raises(DataError, match=r"has 4 \.pdf files"):
        Prepared(tmp_path)
    assert len(Prepared(tmp_path / "**/*.txt").train) == 1
