"""generate_text.py --input, against transformers' own `generate`."""

import json
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainyard
from data_prep.llm.questions import Question
from inference.text import Generator
from inference.text_scores import rouge_l
from inference.text_scoring import Answer, add_scores
from scripts import generate_text
from tests.launching import GENERATE, LLM, run
from tests.tiny_llms import chat, make_tokenizer, reload, save_model, uneven_chats, write_rows
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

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
    lines = answer(path, on_bad_rows="skip")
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


@pytest.fixture
def batches(monkeypatch):
    """Notes the size of each batch that is answered. A function that is put in front runs before the second one."""
    seen = []
    sample = Generator._sample

    def noting(self, prompts, *others):
        if len(seen) == 2 and callable(seen[0]):
            seen.pop(0)()
        seen.append(len(prompts))
        return sample(self, prompts, *others)

    monkeypatch.setattr(Generator, "_sample", noting)
    return seen


def interrupt():
    raise KeyboardInterrupt


def test_a_broken_job_goes_on_to_the_same_lines_and_no_other_job_does(answer, batches, model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats()[:5])
    job = {"temperature": 1.0, "batch_size": 2, "overwrite": False}
    unbroken = answer(rows, **job)
    (tmp_path / "out.jsonl").unlink()
    batches[:] = [interrupt]
    with pytest.raises(KeyboardInterrupt):
        answer(rows, **job)
    with (tmp_path / ".out.jsonl.progress").open("a") as progress:
        progress.write('{"0/4": {"te')

    other_rows = write_rows(tmp_path / "other.jsonl", uneven_chats()[1:6])
    other_model = str(save_model(tmp_path / "model", seed=1))
    for name, value in {"seed": 1, "system": "Be brief.", "model": other_model, "input": other_rows}.items():
        with pytest.raises(UserError, match=f"differs in .*--{name}"):
            answer(value, **job) if name == "input" else answer(rows, **job, **{name: value})
    batches.clear()
    assert answer(rows, **job) == unbroken
    assert batches == [2, 1] and not list(tmp_path.glob(".*"))


def test_the_output_is_checked_first_and_one_that_appears_is_kept(answer, batches, model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats()[:2])
    with pytest.raises(UserError, match="is not a folder"):
        generate_text.Options(str(model), input=str(rows), output=str(rows / "a.jsonl"))
    with pytest.raises(UserError, match="part of a model"):
        generate_text.Options(str(model), prompt="when", output=str(model / "config.json"), overwrite=True)
    output = tmp_path / "out.jsonl"
    batches.append(lambda: output.write_text("mine"))
    with pytest.raises(UserError, match="appeared meanwhile"):
        answer(rows, batch_size=1, overwrite=False)
    assert output.rename(tmp_path / "mine").read_text() == "mine"
    assert len(answer(rows, overwrite=False)) == 2 and batches == [1, 1]


def test_earlier_answers_in_the_folder_are_not_scored(answer, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"messages": chat("when", "noon")}])
    first = answer(tmp_path)
    (tmp_path / "out.jsonl").rename(tmp_path / "earlier.jsonl")
    assert answer(tmp_path) == first


@pytest.mark.parametrize(
    ("completion", "is_opened", "reference", "score"),
    [
        ("<think>\n\n</think>\n\nYes.", False, "Yes.", 1),
        ("Well.</think>Yes.", True, "<think>Hm.</think>\nYes.", 1),
        ("<think>Yes.</think>No.", False, "<think>Yes.</think>Yes.", 0),
        ("<think>Yes.", False, "Yes.", 0),
        ("Yes.", True, "Yes.", 0),
        ("Write <think>.", False, "Write <think>.", 1),
    ],
)
def test_scores_compare_what_follows_the_thought(completion, is_opened, reference, score):
    given = Answer(completion, [1], True, is_opened)
    add_scores([Question("a:1", chat("when"), references=[reference])], [given], [], MOST)
    assert given.scores == {"exact_match": score, "rouge_l": score}


def test_a_thought_is_seen_where_the_prompt_opens_it_and_where_its_tags_are_special(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    tokenizer.save_pretrained(save_model(tmp_path))
    generator = Generator(str(tmp_path))
    assert generator.encode(chat("when")).opens_thought
    assert (
        generator.decode(tokenizer.encode("<|im_start|>a</think>b<|im_end|>", add_special_tokens=False)) == "a</think>b"
    )


@pytest.mark.parametrize("own", [{}, {"top_k": 5, "min_p": 0.2, "repetition_penalty": 1.5}])
def test_one_prompt_is_sampled_as_transformers_does(own, model):
    generator = trainyard.load(model)
    generator.model.generation_config.update(do_sample=True, **own)
    prompt = generator.encode(chat("when"))
    torch.manual_seed(3)
    sampling = {"temperature": 2.0, "top_p": 0.9, "max_new_tokens": 12, "eos_token_id": generator.end_tokens}
    expected = generator.model.generate(torch.tensor([prompt.tokens]), **sampling)[0, len(prompt.tokens) :]
    assert generator.continue_one(prompt, 12, 2.0, 0.9, seed=3) == expected.tolist()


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
