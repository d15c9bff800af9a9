"""generate_text.py --input, against transformers' own `generate`."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainyard
from modeling.llm.text_scores import rouge_l
from scripts import generate_text
from tests.launching import GENERATE, LLM, run
from tests.tiny_llms import chat, make_tokenizer, reload, save_model, uneven_chats, write_rows
from trainyard.errors import UserError

MOST = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def answer(model, tmp_path):
    def call(path, **options):
        output = tmp_path / "out.jsonl"
        options = {"model": str(model), "max_new_tokens": MOST, "overwrite": True, **options}
        generate_text.main(generate_text.Options(input=str(path), output=str(output), **options))
        return [json.loads(line) for line in output.read_text().split("\n")[:-1]]

    return call


def plain_answer(folder, messages):
    tokenizer = make_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = reload(folder).generate(**prompt, max_new_tokens=MOST, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_batches_give_what_one_prompt_at_a_time_gives(architecture, answer, tmp_path):
    folder = save_model(tmp_path / "model", architecture)
    rows = uneven_chats()[:5]
    lines = answer(write_rows(tmp_path / "rows.jsonl", rows), model=str(folder), batch_size=3)
    assert [line["completion"] for line in lines] == [plain_answer(folder, row["messages"][:-1]) for row in rows]
    assert [line["reference"] for line in lines] == [row["messages"][-1]["content"] for row in rows]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    generator = trainyard.load(model, trainyard.TextGenerator)
    prompts = ["when", "the train leaves at noon", "and?"]
    sampled = generator.batch(prompts, temperature=1, max_new_tokens=MOST, batch_size=1)
    assert sampled == generator.batch(prompts, temperature=1, max_new_tokens=MOST)
    assert sampled != generator.batch(prompts, temperature=1, max_new_tokens=MOST, seed=1)
    assert generator("when", max_new_tokens=MOST) == plain_answer(model, chat("when"))


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"instruction": "when", "input": "", "output": "noon"}, "noon"),
        ({"conversations": [{"from": "human", "value": "when"}, {"from": "gpt", "value": "noon"}]}, "noon"),
        ({"prompt": "when", "chosen": "noon", "rejected": "never"}, "noon"),
        ({"chosen": chat("when", "noon"), "rejected": chat("when", "never")}, "noon"),
        ({"prompt": "when", "completion": "never", "label": False}, None),
        ({"question": "when", "answer": "noon"}, "noon"),
        ({"prompt": chat("when"), "reward_model": {"ground_truth": "noon"}}, "noon"),
        ({"messages": chat("when")}, None),
        ({"text": "when"}, None),
    ],
)
def test_every_shape_gives_its_prompt_and_its_reference(row, reference, answer, tmp_path):
    (line,) = answer(write_rows(tmp_path / "rows.jsonl", [row]))
    assert (line["prompt"], line.get("reference")) == ("when", reference)


def test_a_table_as_a_spreadsheet_saves_it(answer, tmp_path):
    (tmp_path / "my rows.csv").write_text("Frage;Antwort\r\n\r\nwhen;noon\r\n", encoding="utf-8-sig")
    (line,) = answer(tmp_path / "my rows.csv", columns=["Frage=query", "Antwort=response"])
    assert (line["prompt"], line["reference"]) == ("when", "noon")


def test_a_bad_row_stops_the_command_or_keeps_its_line(answer, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "b"}\n' + json.dumps({"prompt": "x y " * 5000}))
    with pytest.raises(UserError, match=r"rows\.jsonl:2"):
        answer(path)
    lines = answer(path, skip_bad_rows=True)
    assert [line["completion"] is None for line in lines] == [False, True, False, True]
    assert "context" in lines[3]["error"]


def test_a_checkpoint_is_scored_beside_its_base(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat("when", "the train"), "heft": 3}])
    steps = {"max_steps": 30, "learning_rate": 3e-2, "report_to": "none", "modules_to_save": "lm_head"}
    run(LLM, tmp_path / "run", model=model, train_data=rows, eval_ratio=0, **steps)
    (tmp_path / "mine.py").write_text("def heavy(completions, heft):\n    return heft\n")
    options = {"compare_with": "base", "reward_funcs": f"{tmp_path}/mine.py:heavy", "max_new_tokens": MOST}
    result = run(GENERATE, model=tmp_path / "run/checkpoint-30", input=rows, output=tmp_path / "out.jsonl", **options)
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["completion"], line["compared_completion"]) == ("the train", plain_answer(model, chat("when")))
    assert "checkpoint-30: exact_match 1.0000, rouge_l 1.0000, reward_heavy 3.0000" in result.console
    assert "base: exact_match 0.0000" in result.console


@settings(derandomize=True, max_examples=50, deadline=None)
@given(*[st.lists(st.sampled_from(["a", "bb", "c", "火"]), min_size=1, max_size=8).map(tuple)] * 2)
def test_rouge_l_follows_its_definition(one, other):
    @cache
    def common(left, right):
        if not left or not right:
            return 0
        if left[0] == right[0]:
            return 1 + common(left[1:], right[1:])
        return max(common(left[1:], right), common(left, right[1:]))

    expected = 2 * common(one, other) / (len(one) + len(other))
    assert rouge_l(", ".join(one).upper(), [" ".join(other).replace("火 ", "火")]) == pytest.approx(expected)
