"""Pairs, labelled answers and prompts, from users' shapes to token rows."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.llm.collator import WithMismatch, extra
from tests.llm_files import TOKENIZER, Prepared
from tests.tiny_llms import chat, write_rows
from trainyard.errors import UserError

SYSTEM = [{"role": "system", "content": "S"}]
PROMPT = SYSTEM + chat("Q1", "A1", "Q2")
SHAREGPT = [{"from": role, "value": text} for role, text in (("human", "Q1"), ("gpt", "A1"), ("human", "Q2"))]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("good", "bad"))
RENDERED = TOKENIZER.apply_chat_template(PROMPT, tokenize=False, add_generation_prompt=True)
MARKED = [f"{RENDERED}«good<|im_end|>»", f"{RENDERED}«bad<|im_end|>»"]
ALPACA = {"instruction": "Q2", "input": "", "history": [["Q1", "A1"]], "system": "S"}
PAIRS = [
    {"messages": PROMPT + GOOD, "rejected_response": "bad"},
    {"messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD},
    {**ALPACA, "output": "good", "rejected_response": "bad"},
    {**ALPACA, "output": "another", "chosen": "good", "rejected": "bad"},
    {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
    {"prompt": PROMPT, "chosen": "good", "rejected": "bad"},
    {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
    {"prompt": "Q2", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD, "messages": PROMPT + GOOD},
    {
        "conversations": SHAREGPT,
        "system": "S",
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
]


def test_every_pair_shape_gives_the_same_rows(prepared):
    assert prepared(*PAIRS, purpose="pairs").marked == MARKED * len(PAIRS)


def test_every_kto_shape_gives_the_same_rows(prepared):
    rows = [
        *({"messages": PROMPT + answer, "label": label} for answer, label in ((GOOD, True), (BAD, False))),
        *({"prompt": PROMPT, "completion": answer, "label": label} for answer, label in ((GOOD, 1), (BAD, 0))),
        *({**ALPACA, "output": answer, "kto_tag": label} for answer, label in (("good", "TRUE"), ("bad", "False"))),
        PAIRS[0],
    ]
    result = prepared(*rows, purpose="labelled")
    assert result.marked == MARKED * 4 and [extra(row)["label"] for row in result.train] == [True, False] * 4


def test_plain_text_pairs_part_where_they_differ(prepared):
    result = prepared({"chosen": "Human: hi Bot:yes", "rejected": "Human: hi Bot:no"}, purpose="pairs")
    assert result.marked == ["Human: hi Bot:«yes<|im_end|>»", "Human: hi Bot:«no<|im_end|>»"]


def test_equal_sides_are_reported_and_do_not_stop_the_run(prepared):
    report = prepared(PAIRS[0], {"prompt": "Q", "chosen": "same", "rejected": "same "}, purpose="pairs").report["train"]
    (row,) = report["left_out"]
    assert row["place"].endswith(":2") and row["kind"] == "filtered" and "the same" in row["reason"]


@pytest.mark.parametrize(
    ("purpose", "row", "message"),
    [
        ("pairs", {"prompt": "Q", "chosen": "A", "worse": "B"}, "--columns worse=rejected"),
        ("pairs", {"prompt": "Q", "chosen": "A", "rejected": ""}, "is empty"),
        ("pairs", {"chosen": chat("Q", "A"), "rejected": chat("other", "B")}, "different prompts"),
        ("pairs", {"prompt": chat("Q", "It is"), "chosen": "4", "rejected": "5"}, "could continue or follow"),
        ("pairs", {"prompt": None, "chosen": "The cat.", "rejected": "That dog."}, "alike only with 'Th'"),
        ("rewards", {"prompt": "Q", "chosen": "A", "rejected": "B", "margin": "1,5"}, "margin must be a number"),
        ("labelled", {"prompt": "Q", "completion": "A", "liked": True}, "--columns liked=label"),
        ("labelled", {"prompt": "Q", "completion": "A", "label": 3}, "true or false"),
        ("prompts", {"task": "Q"}, "--columns task=query"),
        ("prompts", {"question": "Q", "result": 4}, "--columns NAME=answer"),
    ],
)
def test_bad_rows(purpose, row, message, prepared):
    with pytest.raises(UserError, match=f"jsonl:1: .*{message}"):
        prepared(row, purpose=purpose, needs_one_of=["answer"])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text("\n the", min_size=1, max_size=30).filter(str.strip)] * 3), min_size=1, max_size=8),
    st.sampled_from(["left", "right"]),
)
def test_both_sides_always_have_the_same_prompt(tmp_path_factory, triples, side):
    rows = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for prompt, chosen, rejected in [("q" * 14, "a", "b" * 9), *triples]
    ]
    result = Prepared(
        write_rows(tmp_path_factory.mktemp("pairs") / "rows.jsonl", rows),
        purpose="pairs",
        max_length=26,
        truncation=side,
    )
    assert result.report["train"]["cut"] and result.report["train"]["rows_read"] == len(rows)
    for row in result.train:
        start = row["trained"][0]
        assert start == row["rival_trained"][0] > 0 and row["tokens"][:start] == row["rival_tokens"][:start]
        assert row["tokens"] != row["rival_tokens"] and max(len(row["tokens"]), len(row["rival_tokens"])) <= 26


def test_rows_of_one_prompt_are_held_out_together(prepared):
    rows = [{"prompt": f"Q{number % 10}", "chosen": f"A{number}", "rejected": "B"} for number in range(40)]
    result = prepared(*rows, purpose="pairs", eval_ratio=0.3)
    train, held_out = (
        {tuple(row["tokens"][: row["trained"][0]]) for row in split} for split in (result.train, result.eval)
    )
    assert len(held_out) == 3 and not train & held_out


def test_each_prompt_is_mismatched_with_another_rows_answer(prepared):
    rows = [{"prompt": f"Q{number}", "completion": f"A{number}", "label": True} for number in range(7)]
    mismatched = WithMismatch(prepared(*rows, purpose="labelled").train, seed=0, max_length=99)
    numbers = [
        [int(digit) for digit in TOKENIZER.decode(mismatched[row]["mismatch"]["tokens"]) if digit.isdigit()]
        for row in range(7)
    ]
    assert (
        all(own == row != other for row, (own, other) in enumerate(numbers))
        and len({other for _, other in numbers}) == 7
    )


def test_prompts_keep_their_other_columns_for_the_rewards(prepared):
    rows = [
        {"messages": PROMPT, "Level": 3},
        {"messages": PROMPT + GOOD},
        {**ALPACA, "solution": "long", "gold": [1, 2]},
    ]
    result = prepared(*rows, purpose="prompts", columns=["gold=answers_wanted"])
    assert result.marked == [RENDERED] * 3
    columns = [json.loads(row["extra"])["columns"] for row in result.train]
    assert columns == [{"level": 3}, {"solution": "good"}, {"solution": "long", "answers_wanted": [1, 2]}]
