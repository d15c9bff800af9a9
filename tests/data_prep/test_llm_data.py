"""Shapes, file types, templates and mixtures, from users' files to token ids and labels."""

import csv
import json
import random
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.llm import encoding, self_cognition
from data_prep.llm.collator import trained_mask
from data_prep.llm.columns import KNOWN_COLUMNS
from data_prep.llm.records import read_records
from data_prep.rows import LeftOut
from tests.llm_files import TOKENIZER, Prepared
from tests.tiny_llms import CHATML, chat, make_tokenizer, padded_batch, write_rows
from trainyard.errors import UserError

S, Q1, A1, Q2, A2 = "Be brief.", 'Say "hi", 你好', "  hi;\tNA", "Add\n1, 2", "3\n\n\u2028done"
SYSTEM = [{"role": "system", "content": S}]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


SHAPES = {
    "messages": {"messages": SYSTEM + chat(Q1, A1, Q2, A2), "system": "loses to the turn"},
    "parts": {
        "Messages": [
            {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in SYSTEM + chat(Q1, A1, Q2, A2)
        ]
    },
    "sharegpt": {"conversations": sharegpt(Q1, A1, Q2, A2), "system": S},
    "paired": {"conversation": [{"human": Q1, "assistant": A1}, {"assistant": A2, "human": Q2}], "system_prompt": S},
    "alpaca": {"instruction": "Add", "input": "1, 2", "output": A2, "history": [[Q1, A1]], "system": S},
    "alpaca, no input": {"instruction": Q2, "input": "", "output": A2, "history": [[Q1, A1]], "system": S},
    "alpaca, only input": {"instruction": "", "input": Q2, "output": A2, "history": [[Q1, A1]], "system": S},
    "query": {"System": S, "Query": Q2, "Response": A2, "History": [[Q1, A1]]},
    "completion": {"prompt": SYSTEM + chat(Q1, A1, Q2), "completion": [{"role": "assistant", "content": A2}]},
    "swift pair": {"messages": SYSTEM + chat(Q1, A1, Q2, A2), "rejected_response": "4"},
    "trl pair": {"prompt": SYSTEM + chat(Q1, A1, Q2), "chosen": A2, "rejected": "4"},
    "implicit pair": {"chosen": SYSTEM + chat(Q1, A1, Q2, A2), "rejected": SYSTEM + chat(Q1, A1, Q2, "4")},
    "factory pair": {"conversations": sharegpt(Q1, A1, Q2), "system": S, "chosen": {"from": "gpt", "value": A2}},
    "kto": {"messages": SYSTEM + chat(Q1, A1, Q2, A2), "label": True},
}


def write_table(path, rows, as_text=json.dumps, encoding="utf-8", title="", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(title)
        writer = csv.writer(file, **dialect)
        writer.writerow(rows[0])
        writer.writerows(
            [value if isinstance(value, str) else as_text(value) for value in row.values()] for row in rows
        )


WRITERS = {
    "a.jsonl": write_rows,
    "b.JSON": lambda path, rows: path.write_text(
        json.dumps(rows, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig"
    ),
    "c.csv": write_table,
    "d d.csv": lambda path, rows: write_table(path, rows, repr, "utf-8-sig", "Messages\r\n\r\n", delimiter=";"),
    "e.tsv": lambda path, rows: write_table(path, rows, encoding="utf-16", delimiter="\t"),
    "f.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "saved": lambda path, rows: Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_file_type_gives_the_same_ids_and_labels(shape, tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / name, [SHAPES[shape]])
    expected, rows = padded_batch(TOKENIZER, [SHAPES["messages"]]), Prepared(tmp_path).train
    assert len(rows) == len(WRITERS)
    for row in rows:
        assert row["tokens"] == expected["input_ids"][0].tolist(), row["id"]
        assert trained_mask(row).tolist() == (expected["labels"][0] != -100).tolist(), row["id"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text('a ,;|\t"\n好', min_size=1).filter(str.strip)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_quoted_cells_come_back_as_they_were_written(tmp_path_factory, pairs, separator):
    path, rows = (
        tmp_path_factory.mktemp("csv") / "rows.csv",
        [{"query": query, "response": response} for query, response in pairs],
    )
    write_table(path, rows, delimiter=separator, quoting=csv.QUOTE_ALL)
    records = list(read_records(path, "", KNOWN_COLUMNS, "line"))
    if refused := [record for record in records if isinstance(record, LeftOut)]:
        assert separator == "\t" and "quote" in refused[0].reason and "\t" in "".join(map("".join, pairs))
    else:
        assert [record.fields for record in records] == rows


def test_spellings_of_tool_calls_agree(prepared, tmp_path):
    tool = {"name": "clock", "description": "The time", "parameters": {"type": "object"}}
    call = {"name": "clock", "arguments": {"city": "Oslo"}}
    ask, answer = chat("Time?", "Noon.")
    openai_call = {"type": "function", "function": {**call, "arguments": json.dumps(call["arguments"])}}
    openai = [
        ask,
        {"role": "assistant", "content": None, "tool_calls": [openai_call]},
        {"role": "tool", "content": "12"},
        answer,
    ]
    swift = [
        ask,
        {"role": "tool_call", "content": json.dumps(call)},
        {"role": "tool_response", "content": "12"},
        answer,
    ]
    factory = zip(
        ("human", "function_call", "observation", "gpt"), ("Time?", json.dumps(call), "12", "Noon."), strict=True
    )
    rows = [
        {"messages": openai, "tools": [{"type": "function", "function": tool}]},
        {"messages": swift, "tools": json.dumps([{"type": "function", "function": tool}])},
        {"conversations": [{"from": role, "value": text} for role, text in factory], "tools": json.dumps([tool])},
    ]
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "rows.parquet")
    (text,) = {
        *prepared(*rows, template="chatml").marked,
        *Prepared(tmp_path / "rows.parquet", template="chatml").marked,
    }
    assert json.dumps({"type": "function", "function": tool}) in text.partition("«")[0]
    assert text.endswith(
        f"assistant\n«<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>»\n<|im_start|>user\n<tool_response>\n12\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n«Noon.<|im_end|>»"
    )
    with pytest.raises(UserError, match=r"rows.jsonl:1: the chat template .* would drop `tool_calls`"):
        prepared(rows[0])


@pytest.mark.parametrize(
    ("loss_scale", "marked"),
    [("default", "U:a A:«b$»U:c A:«d$»"), ("last_round", "U:a A:b$U:c A:«d$»"), ("all", "U«:a A:b$U:c A:d$»")],
)
def test_loss_scale(loss_scale, marked, prepared):
    template = TURN.replace("[", "U:").replace("]", " A:").replace("ANSWER", "{{ m.content + eos_token }}")
    result = prepared(
        {"messages": chat("a", "b", "c", "d", "unanswered")}, tokenizer=make_tokenizer(template), loss_scale=loss_scale
    )
    assert result.marked == [marked.replace("$", "<|im_end|>")]


TURN = "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}ANSWER{% endif %}{% endfor %}"
TEMPLATES = {
    "none, so the fallback": (None, ["User:\na\n\nAssistant:\n«b$»\n\nUser:\nc\n\nAssistant:\n«d$»"]),
    "no end token": (TURN.replace("ANSWER", "{{ m.content }}. "), ["[a]«b$»", "[a]b. [c]«d$»"]),
    "drops old reasoning": (
        TURN.replace("ANSWER", "{{ '<think>' if loop.last }}{{ m.content }}<|im_end|>"),
        ["[a]«<think>b$»", "[a]b$[c]«<think>d$»"],
    ),
    "opens reasoning in the prompt": (
        TURN.replace("ANSWER", "{{ m.content }}<|im_end|>") + "{{ '<think>' if add_generation_prompt }}",
        ["[a]<think>\n</think>\n\n«b$»", "[a]b$[c]<think>\n</think>\n\n«d$»"],
    ),
    "closes the whole chat": (
        TURN.replace("ANSWER", "{{ m.content }}<|im_end|>") + "{{ '<|endoftext|>' if not add_generation_prompt }}",
        ["[a]«b$»[c]«d$»"],
    ),
    "prints the date": (
        "{{ strftime_now('%Y') }}" + TURN.replace("ANSWER", "{{ m.content }}<|im_end|>"),
        ["2025[a]«b$»[c]«d$»"],
    ),
    "marks the open question, and has a channel": (
        TURN.replace("[", "[{{ '!' if loop.last }}").replace("ANSWER", " final:{{ m.content }}<|im_end|>"),
        ["[!a]« final:b$»", "[a] final:b$[!c]« final:d$»"],
    ),
    "marks the open question": (
        TURN.replace("[", "[{{ '!' if loop.last }}").replace("ANSWER", "{{ m.content }}<|im_end|>"),
        ["[!a]«b$»", "[a]b$[!c]«d$»"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_that_a_chat_would_give_it(name, prepared):
    template, marked = TEMPLATES[name]
    result = prepared({"messages": chat("a", "b", "c", "d")}, tokenizer=make_tokenizer(template))
    assert [text.replace("<|im_end|>", "$") for text in result.marked] == marked


def test_a_tokenizer_without_offsets_gets_the_same_labels(prepared, monkeypatch):
    expected = prepared(SHAPES["messages"]).marked
    monkeypatch.setattr(type(TOKENIZER), "is_fast", False)
    assert prepared(SHAPES["messages"]).marked == expected


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML, None])
@pytest.mark.parametrize(
    "row", [{"messages": chat("a", "b" * 40)}, {"text": "a"}, {"text": "<|endoftext|>a<|im_end|>"}]
)
def test_one_bos_and_a_trained_end_token(template, row, prepared):
    (result,) = prepared(row, tokenizer=make_tokenizer(template, adds_bos=True), max_length=30, truncation="left").train
    assert result["tokens"][0] == 0 and result["tokens"].count(0) == 1
    assert result["tokens"][-1] == TOKENIZER.pad_token_id != result["tokens"][-2] and trained_mask(result)[-1]


def test_system_prompt_is_text_and_yields_to_the_rows_own(prepared):
    system = 'It\'s "{{ 1 + 1 }}" %} \\n $(x)\n你好 🚂'
    without, own = prepared({"messages": chat("a", "b")}, SHAPES["messages"], system=system).marked
    assert without.startswith(f"<|im_start|>system\n{system}<|im_end|>") and own.startswith(f"<|im_start|>system\n{S}<")


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("max_length", [4, 5, 17, 1000])
def test_windows_train_every_token_of_each_document_once(adds_bos, max_length, prepared, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_PIECE_CHARACTERS", 40)
    tokenizer, texts = make_tokenizer(adds_bos=adds_bos), ["the train leaves, at noon. " * 9, "x", "你好" * 3]
    rows = prepared(*({"text": text} for text in texts), tokenizer=tokenizer, max_length=max_length).train
    assert max(len(row["tokens"]) for row in rows) <= max_length
    assert all(row["tokens"][0] == 0 for row in rows) == adds_bos
    for line, text in enumerate(texts, 1):
        own = [row for row in rows if row["id"].endswith(f":{line}")]
        targets = [
            token for row in own for token, trained in zip(row["tokens"], trained_mask(row), strict=True) if trained
        ]
        assert targets == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("text_rows", "texts"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\nc"])]
)
def test_txt_files(text_rows, texts, tmp_path):
    (tmp_path / "book.txt").write_bytes(b"\xef\xbb\xbf\r\na\r\n b\r\n\r\nc\r\n")
    rows = Prepared(tmp_path / "*.txt", text_rows=text_rows).train
    assert [TOKENIZER.decode(row["tokens"][:-1]) for row in rows] == texts and rows[0]["id"].endswith(
        "book.txt:" + "21"[text_rows == "file"]
    )


def prose(paragraphs, width=70):
    chance = random.Random(0)
    words = ["the", "train", "leaves", "from", "platform", "at", "noon", "and", "nobody", "is", "waiting"]
    sentences = [" ".join(chance.choices(words, k=chance.randint(5, 25))).capitalize() + "." for _ in range(150)]
    return [textwrap.fill(" ".join(sentences[index::paragraphs]), width) for index in range(paragraphs)]


CHINESE = textwrap.fill("火车中午从三号站台出发，没有人在等它。" * 9, 35)


@pytest.mark.parametrize(
    ("documents", "between"),
    [
        pytest.param(prose(30), "\n\n", id="a book"),
        pytest.param(prose(30, 120), "\n \n\n", id="a wide book"),
        pytest.param([CHINESE] * 3, "\n\n", id="Chinese"),
        pytest.param(prose(30, 9999), "\n", id="a paragraph a line"),
        pytest.param(prose(150, 9999), "\n", id="a sentence a line"),
        pytest.param([line[:-1].lower() for line in prose(150, 9999)], "\n", id="transcripts"),
        pytest.param(
            [f"Q: When does train {n} leave? A: At noon from track {n}" for n in range(99)], "\n", id="records"
        ),
    ],
)
def test_wrapped_prose_is_read_by_paragraphs_and_other_text_by_lines(documents, between, tmp_path):
    (tmp_path / "a.txt").write_text(between.join(documents) + "\n", encoding="utf-8", newline="\r\n")
    assert [record.fields["text"] for record in read_records(tmp_path / "a.txt", "", (), "auto")] == documents


def test_wrapped_prose_without_paragraphs_needs_a_decision(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(prose(30)))
    with pytest.raises(UserError, match=r"a\.txt: .* --txt_rows file"):
        Prepared(tmp_path / "a.txt")


def test_long_rows_are_dropped_or_cut_and_never_kept_without_a_target(prepared):
    rows = [{"messages": chat(*pair)} for pair in [("a", "b"), ("q" * 50, "b"), ("a", "z" * 50)]]
    deleted, right, left = (prepared(*rows, max_length=20, truncation=how) for how in ("delete", "right", "left"))
    places = [
        [[row["place"][-1] for row in result.report["train"][part]] for part in ("left_out", "cut")]
        for result in (deleted, right, left)
    ]
    assert places == [[["2", "3"], []], [["2"], ["3"]], [[], ["2", "3"]]]
    assert right.marked[1].endswith("assistant\n«" + "z" * 10 + "»") and left.marked[1].endswith(
        "assistant\n«b<|im_end|>»"
    )
    assert [len(row["tokens"]) for row in left.train[1:]] == [20, 20]


BAD_ROWS = [
    ('{"query": "a", "response": "b"', "not JSON"),
    ('{"query": "a", "response": " "}', "turn 2, the assistant's, is empty"),
    ('{"query": "a", "response": null}', "no answer among the columns query"),
    ('{"messages": [{"x": 1}]}', "has no `role`"),
    ('{"query": "a", "response": "b", "history": ["x"]}', "history must be"),
    (json.dumps({"messages": chat("a")}), "no answer to train on"),
    (json.dumps({"messages": [{"role": "tool", "content": "a"}, *chat("b", "c")]}), "result of a tool"),
    (json.dumps({"messages": [{"role": "narrator", "content": "a"}]}), "unknown role 'narrator'"),
    (json.dumps({"messages": chat([{"type": "image"}], "b")}), "only text"),
    (json.dumps({"messages": chat("a\ud800", "b")}), "not UTF-8"),
    (json.dumps({"messages": chat(*"ab" * 501)}), "over the limit"),
]


def test_every_bad_row_is_named_by_file_and_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n\n".join(['{"query": "a", "response": 72}', *(line for line, _ in BAD_ROWS)]))
    with pytest.raises(UserError) as raised:
        Prepared(path)
    lines = str(raised.value).splitlines()[1:]
    for index, (line, (_, reason)) in enumerate(zip(lines, BAD_ROWS, strict=True)):
        assert line.startswith(f"  {path}:{3 + 2 * index}: ") and reason in line
    skipped = Prepared(path, skip_bad_rows=True)
    assert (skipped.report["train"]["rows_read"], skipped.report["train"]["rows_kept"]) == (len(BAD_ROWS) + 1, 1)
    assert skipped.marked[0].endswith("«72<|im_end|>»")


@pytest.mark.parametrize(
    ("row", "columns", "turns"),
    [
        ({"question": "Q", "input": "X", "answer": "A"}, "question=query", ("Q", "A")),
        ({"question": "Q", "input": "X", "answer": "A"}, "input=query", ("X", "A")),
        ({"question": "Q", "input": "X", "answer": "A"}, "question=instruction", ("Q\nX", "A")),
        ({"text": "Q", "output": "A"}, "text=query", ("Q", "A")),
        ({"problem": "Q", "solution": "long", "answer": "A"}, "solution=response", ("Q", "long")),
        ({"Frage": "Q", "Die Antwort": "A"}, "frage=query die_antwort=response", ("Q", "A")),
    ],
)
def test_unclear_columns_are_an_error_that_shows_the_flag(row, columns, turns, prepared):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*--columns {columns}"):
        prepared(row, skip_bad_rows=True)
    assert prepared(row, columns=columns.split()).marked == prepared({"messages": chat(*turns)}).marked


def test_a_misspelled_column_a_lost_prompt_and_a_bad_answer_do_not_pass(prepared):
    with pytest.raises(UserError, match="no column qestion, only: answer, question"):
        prepared({"question": "Q", "answer": "A"}, columns=["qestion=query"])
    with pytest.raises(UserError, match="jsonl:2: `text` is the answer in other rows"):
        prepared({"prompt": "Q", "text": "A"}, {"text": "A"})
    rows = [{"prompt": "Q", "completion": answer, "label": label} for answer, label in (("good", True), ("bad", False))]
    assert [row["place"][-1] for row in prepared(*rows).report["train"]["left_out"]] == ["2"]


@pytest.mark.parametrize("seed", range(5))
def test_counts_are_met_and_no_copy_leaks_into_validation(seed, tmp_path):
    chance = random.Random(seed)
    numbers = {"small": [chance.randrange(15) for _ in range(20)], "large": range(100)}
    for name, values in numbers.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"query": f"q{value}", "response": "a"} for value in values])
    result = Prepared(f"{tmp_path}/small.jsonl#70", f"{tmp_path}/large.jsonl#30", eval_ratio=0.2, seed=seed)
    for name, count in {"small": 70, "large": 30}.items():
        assert sum(f"{name}.jsonl" in row["id"] for row in result.train + result.eval) == count
        assert any(f"{name}.jsonl" in row["id"] for row in result.eval)
    assert not {tuple(row["tokens"]) for row in result.train} & {tuple(row["tokens"]) for row in result.eval}
    assert len({row["id"] for row in result.eval}) == len(result.eval)
    assert [source["rows_not_drawn"] for source in result.report["sources"]] == [0, 70]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rows.jsonl#0", "number of rows"),
        ("row.jsonl", "does not exist"),
        ("*.csv", "matches no file"),
        ("x.gz", "is none of"),
        ("empty.jsonl", "has no rows"),
    ],
)
def test_bad_sources(name, message, tmp_path):
    for file in ("x.gz", "empty.jsonl"):
        (tmp_path / file).touch()
    with pytest.raises(UserError, match=message):
        Prepared(tmp_path / name)


def test_the_cache_is_reused_until_a_file_or_the_template_changes(tmp_path):
    row = {"query": "a", "response": "b"}
    write_rows(tmp_path / "a#1.jsonl", [row])
    first = Prepared(tmp_path).folder
    assert Prepared(tmp_path).folder == first != Prepared(tmp_path, system="Hi").folder
    write_rows(tmp_path / "b.jsonl", [row])
    assert len(Prepared(tmp_path).train) == 2
    assert len(Prepared(write_rows(tmp_path / "a#1.jsonl", [row] * 3)).train) == 3


def test_self_cognition_fills_in_both_languages_and_is_not_held_out(prepared):
    rows = [{"query": f"q{number}", "response": "a"} for number in range(10)]
    result = prepared(
        *rows, eval_ratio=0.3, model_name=["小皮", "Pip {0} Jr"], model_author=["Rail Labs"], self_cognition_rows=100
    )
    taught = [
        text for text, row in zip(result.marked, result.train, strict=True) if row["id"].startswith(self_cognition.NAME)
    ]
    assert len(taught) == 100 and len(set(taught)) == 45 and len(result.eval) == 3
    for text in taught:
        assert ("Pip {0} Jr" if text.partition("«")[0].isascii() else "小皮") in text.partition("«")[2]


@pytest.mark.parametrize(
    ("answer", "marked"), [("<think>T</think>A", "<think>«T</think>A$»"), ("<b>", "<think>\n</think>\n\n«<b>$»")]
)
def test_reasoning_is_trained_even_if_the_template_strips_it(answer, marked, prepared):
    template = (
        TURN.replace("ANSWER", "{{ m.content.split('</think>')[-1] }}<|im_end|>")
        + "{{ '<think>' if add_generation_prompt }}"
    )
    result = prepared({"messages": chat("a", answer)}, tokenizer=make_tokenizer(template))
    assert result.marked == ["[a]" + marked.replace("$", "<|im_end|>")]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('id,text\n1,"a\n| Input | Output |"\n', [{"id": "1", "text": "a\n| Input | Output |"}]),
        ("Frage,Antwort\nWhat is a prompt,text\n", [{"frage": "What is a prompt", "antwort": "text"}]),
        ("Export, 2024\nquery,response\ndef f():,  return\n", [{"query": "def f():", "response": "  return"}]),
        ('query, response\na, "b, c"\n', [{"query": "a", "response": "b, c"}]),
        ("question,answers\na,\"['b', 'c']\"\n", [{"question": "a", "answers": ["b", "c"]}]),
    ],
)
def test_a_row_is_never_taken_for_the_header(text, rows, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    assert [record.fields for record in read_records(tmp_path / "rows.csv", "", KNOWN_COLUMNS, "line")] == rows


def test_a_large_file_is_skimmed_for_broken_lines_first(tmp_path, monkeypatch):
    monkeypatch.setattr("data_prep.llm.prepare.SKIMMED_BYTES", 10)
    monkeypatch.setattr("data_prep.llm.reader.Reader.batches", None)
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n\n{"text": "cut of')
    with pytest.raises(UserError, match="jsonl:3: not JSON"):
        Prepared(tmp_path / "rows.jsonl")


def test_a_folder_is_read_without_its_runs_and_through_each_link_once(tmp_path):
    (tmp_path / "run/logs").mkdir(parents=True)
    for name in ("run.json", "metrics.jsonl"):
        (tmp_path / "run" / name).write_text('{"step": 1}')
    (tmp_path / "rows.jsonl").write_text('{"query": "a", "response": "b"}')
    (tmp_path / "again").symlink_to(tmp_path)
    assert Prepared(tmp_path).report["train"]["rows_read"] == 1


@pytest.mark.parametrize("cache", ["data/cache", "data", "."])
@pytest.mark.parametrize("source", ["data", "data/**/*.json*", "data/*"])
def test_a_cache_among_the_data_is_not_read(source, cache, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/rows.jsonl", [{"query": "a", "response": "b"}])
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / cache))
    first = Prepared(tmp_path / source)
    if cache == "data/cache":
        write_rows(tmp_path / cache / "kernel.json", [{"text": "what else a cache holds"}])
    assert Prepared(tmp_path / source).folder == first.folder
