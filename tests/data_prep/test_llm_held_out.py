"""Which rows of text data train, which evaluate, and which are left out."""

import pytest
from datasets import Dataset, DatasetDict

from data_prep.llm.chat.template import ChatTemplate
from data_prep.llm.prepare import DataSettings, prepare
from data_prep.llm.reader import Reader
from data_prep.llm.sources import resolve
from tests.llm_files import TOKENIZER, Prepared
from tests.tiny_llms import chat, write_rows
from training.reports.remnant import check_enough_is_kept
from trainyard.errors import DataError

PARTS = ("test", "validation", "train")


def rows_of(part, count=4, **columns):
    return [{"query": f"{part} {number}?", "response": "yes", **columns} for number in range(count)]


def questions(rows):
    return sorted(TOKENIZER.decode(row["tokens"]).partition("user\n")[2].partition("?")[0] for row in rows)


def all_of(part):
    return [f"{part} {number}" for number in range(4)]


def as_files(folder):
    for part in PARTS:
        write_rows(folder / f"{part}.jsonl", rows_of(part))
    return folder


def as_hub_folder(folder):
    (folder / "data").mkdir()
    for part in PARTS:
        Dataset.from_list(rows_of(part)).to_parquet(folder / f"data/{part}-00000-of-00001.parquet")
    return folder


def as_saved_dict(folder):
    DatasetDict({part: Dataset.from_list(rows_of(part)) for part in PARTS}).save_to_disk(folder)
    return folder


def as_table(folder):
    lines = [f"{row['query']},yes,{part.title()}" for part in PARTS for row in rows_of(part)]
    (folder / "all.csv").write_text("\n".join(["query,response,Split", *lines]))
    return folder / "all.csv"


@pytest.mark.parametrize(
    "write", [as_files, as_hub_folder, as_saved_dict, as_table, lambda folder: as_files(folder) / "*.jsonl"]
)
def test_each_part_goes_to_its_side(write, tmp_path):
    source = write(tmp_path)
    alone = Prepared(source, eval_ratio=0.3)
    on_both_sides = Prepared(source, eval_data=[str(source)])
    for data in (alone, on_both_sides):
        assert (questions(data.train), questions(data.eval)) == (all_of("train"), all_of("validation"))
    assert "the test part" in str([alone.report["warnings"], alone.report["train"]["left_out"]])
    check_enough_is_kept(alone.report, 0)
    to_answer = Reader({}, "auto", 0, "text", ()).read(resolve(str(source), "eval"))
    assert len(list(to_answer)) == 12


def test_a_test_part_trains_or_evaluates_only_when_it_is_named(tmp_path):
    (as_files(tmp_path) / "validation.jsonl").unlink()
    held_out = Prepared(tmp_path, eval_ratio=0.3)
    assert len(held_out.eval) == 1 and questions(held_out.train + held_out.eval) == all_of("train")
    assert questions(Prepared(tmp_path, eval_data=[str(tmp_path)]).eval) == all_of("test")
    marked = write_rows(tmp_path / "marked.jsonl", rows_of("test", split="test"))
    for source in (tmp_path / "test.jsonl", tmp_path / "test*", marked):
        assert questions(Prepared(source).train) == all_of("test")


def test_a_tables_test_rows_are_listed_and_may_lack_their_answers(prepared, tmp_path):
    rows = [*rows_of("train", split="train"), *rows_of("test", 2, split="test", response="")]
    left_out = prepared(*rows).report["train"]["left_out"]
    assert [(row["place"], row["kind"]) for row in left_out] == [
        (f"{tmp_path}/rows.jsonl:{line}", "set aside") for line in (5, 6)
    ]
    with pytest.raises(DataError, match="jsonl:5: turn 2"):
        prepared(*rows, columns=["split=_"])


def test_a_count_is_drawn_from_the_training_part_and_bounds_the_validation_part(tmp_path):
    table = as_table(tmp_path)
    for count, evaluated in {2: 2, 9: 4}.items():
        data = Prepared(f"{table}#{count}", eval_ratio=0.3)
        assert (len(data.train), len(data.eval)) == (count, evaluated)
        assert set(questions(data.train)) <= set(all_of("train"))
    with pytest.raises(DataError, match=r"all\.csv#3"):
        prepare(DataSettings([str(table)]), TOKENIZER, ChatTemplate(TOKENIZER), None, 1, max_samples=3)


@pytest.mark.parametrize(
    ("purpose", "trained", "evaluated"),
    [
        ("text", {"query": "same?", "response": "A"}, {"messages": chat(" same?", "A\n"), "system": "S"}),
        (
            "pairs",
            {"query": "same?", "chosen": "A", "rejected": "B"},
            {"query": "same?", "chosen": "C", "rejected": "A"},
        ),
        (
            "labelled",
            {"query": "same?", "response": "A", "label": True},
            {"query": "same?", "response": "B", "label": False},
        ),
        ("prompts", {"query": "same?", "answer": "4"}, {"messages": chat("same?", "four")}),
    ],
)
def test_an_evaluated_row_never_trains(purpose, trained, evaluated, prepared, tmp_path):
    rows = [trained, {**trained, "query": "other?"}]
    options = {"purpose": purpose, "eval_data": [str(write_rows(tmp_path / "mine.jsonl", [evaluated]))]}
    data = prepared(*rows, **options)
    assert questions(data.train) == ["other"]
    (row,) = data.report["train"]["left_out"]
    assert (row["place"], row["kind"]) == (f"{tmp_path}/rows.jsonl:1", "set aside")
    assert questions(prepared(*rows, train_on_eval_data=True, **options).train) == ["other", "same"]


def test_a_copy_of_a_validation_row_never_trains_and_others_fill_the_count(tmp_path):
    write_rows(as_files(tmp_path) / "train.jsonl", rows_of("train") + rows_of("validation"))
    assert questions(Prepared(f"{tmp_path}#4", eval_ratio=0.3).train) == all_of("train")
    with pytest.raises(DataError, match="--train_on_eval_data true"):
        Prepared(tmp_path / "test.jsonl", eval_data=[str(tmp_path / "test.jsonl")])


def test_the_windows_of_a_document_stay_on_one_side(prepared):
    data = prepared(*({"text": f"{number} " * 30} for number in range(6)), max_length=8, eval_ratio=0.3)
    trained, evaluated = ({row["id"] for row in rows} for rows in (data.train, data.eval))
    assert len(data.eval) > len(evaluated) == 2 and not trained & evaluated


@pytest.mark.parametrize(("unusable", "is_a_remnant"), [(8, False), (100, True)])
def test_rows_that_a_count_does_not_draw_are_no_loss(unusable, is_a_remnant, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", rows_of("good", 100, label=True) + rows_of("bad", unusable, label=False))
    report = Prepared(f"{path}#10").report
    assert len(report["train"]["left_out"]) == unusable
    if is_a_remnant:
        with pytest.raises(DataError, match="10 of the 20 rows"):
            check_enough_is_kept(report, 0.1)
    else:
        check_enough_is_kept(report, 0.1)
