"""Small templates that each have one habit of a real family of models."""

import json
import shutil
from unittest import mock

import pytest

from data_prep.llm.chat.template import ChatTemplate
from tests.launching import LLM, ROOT, run
from tests.tiny_llms import CHATML, chat, make_tokenizer
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored/format-1-templates"
SYSTEM = {"role": "system", "content": "S"}
TEXT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }}){% endfor %}"
END = "<|im_end|>"


def template(answer, prompt="", question=TEXT, result=TEXT, system=TEXT):
    """Questions stand in [], and results of tools in {}."""
    turns = {"system": system, "user": f"[{question}]", "tool": "{{ '{' }}" + result + "{{ '}' }}", "assistant": answer}
    body = "".join(f"{{% if m.role == '{role}' %}}{text}{{% endif %}}" for role, text in turns.items())
    return f"{{% for m in messages %}}{body}{{% endfor %}}{{{{ {json.dumps(prompt)} if add_generation_prompt }}}}"


def calling(*names, ids=None, **fields):
    calls = [{"name": name, "arguments": {}} for name in names]
    results = [{"role": "tool", "content": name.upper()} for name in names]
    for call, result, identity in zip(calls, results, ids or (), strict=False):
        call["id"] = result["tool_call_id"] = identity
    return [*chat("a"), {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results, chat("", "b")[1]]


@pytest.fixture
def encode(prepared):
    def marked(source, messages, **options):
        result = prepared({"messages": messages}, tokenizer=make_tokenizer(source), **options)
        return [text.replace(END, "$") for text in result.marked]

    return marked


HEADER = "{% if add_generation_prompt %}{{ 'A:' }}{% endif %}"


@pytest.mark.parametrize(
    ("answer", "header", "question", "renderings", "expected"),
    [
        pytest.param("A:" + TEXT, HEADER, "a", 1, "[a]A:« b$»", id="plain"),
        pytest.param("A:{{ m.content | trim }}", HEADER, "a", 2, "[a]A:«b$»", id="changes this answer"),
        pytest.param("A:<note>" + TEXT, HEADER, "a", 2, "[a]A:«<note> b$»", id="opens every answer"),
        pytest.param(
            "A:" + TEXT,
            "{% if add_generation_prompt %}{{ 'A:' + ('<hurry>' if '!' in messages[0].content else '') }}{% endif %}",
            "a!",
            4,
            "[a!]A:« b$»",
            id="its header depends on the question",
        ),
    ],
)
def test_a_row_is_rendered_once_if_its_answer_is_simply_appended(answer, header, question, renderings, expected):
    turn = f"{{% if m.role == 'assistant' %}}{answer}{END}{{% else %}}[{TEXT}]{{% endif %}}"
    tokenizer = make_tokenizer(f"{{% for m in messages %}}{turn}{{% endfor %}}{header}")
    chat_template = ChatTemplate(tokenizer)
    chat_template.passages(chat("another", "row"), None, "default")
    with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
        (passage,) = chat_template.passages(chat(question, " b"), None, "default")
    ((start, end),) = passage.trained
    assert f"{passage.text[:start]}«{passage.text[start:end]}»".replace(END, "$") == expected
    assert render.call_count == renderings


def test_a_second_call_that_the_template_would_drop_is_refused(encode):
    """As in gpt-oss."""
    first_only = template(TEXT + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]") + END)
    assert encode(first_only, calling("f")) == ["[a]«(f)$»{F}«b$»"]
    assert encode(template(TEXT + CALLS + END), calling("f", "g")) == ["[a]«(f)(g)$»{F}{G}«b$»"]
    with pytest.raises(UserError, match=r"rows.jsonl:1: .* would drop a turn's second tool call"):
        encode(first_only, calling("f", "g"))


@pytest.mark.parametrize(
    ("before_answer", "prefill", "trained"),
    [
        pytest.param("", "<think>\n", "\n</think>\n\nb$", id="R1-Distill"),
        pytest.param("", "<think>", "\n</think>\n\nb$", id="OLMo-3-Think"),
        pytest.param("</think>", "<think>", "</think>b$", id="GLM-4.7"),
        pytest.param("<think></think>", "<think>\n", "</think>b$", id="Nemotron-3"),
        pytest.param("", "<thought></thought>", "b$", id="Gemma 4"),
    ],
)
def test_a_plain_answer_is_trained_after_the_prompt_that_is_served(before_answer, prefill, trained, encode):
    source = template("A:" + before_answer + TEXT + END, prompt="A:" + prefill)
    served = make_tokenizer(source).apply_chat_template(chat("a"), add_generation_prompt=True, tokenize=False)
    assert encode(source, chat("a", "b"), trains_empty_thought=True) == [f"{served}«{trained}»"]
    assert encode(source, chat("a", "b")) == [f"{served}{trained.removesuffix('b$')}«b$»"]


def test_an_empty_thought_is_trained_only_on_request(prepared, encode):
    """As in Qwen3."""
    thought = "{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    source = template(thought + TEXT + END)
    plain = chat("a", "b", "c", "d")
    reasoned = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "T"}]
    empty = "<think>\n\n</think>\n\n"
    assert encode(source, plain) == [f"[a]{empty}«b$»", f"[a]b$[c]{empty}«d$»"]
    assert encode(source, plain, loss_scale="last_round") == [f"[a]b$[c]{empty}«d$»"]
    assert encode(source, plain, loss_scale="all") == [f"[«a]b$[c]»{empty}«d$»"]
    assert encode(source, plain, trains_empty_thought=True) == [f"[a]«{empty}b$»", f"[a]b$[c]«{empty}d$»"]
    assert encode(source, reasoned) == ["[a]«<think>\nT\n</think>\n\nb$»"]

    def scored(purpose, **row):
        result = prepared({"prompt": "a", **row}, tokenizer=make_tokenizer(source), purpose=purpose)
        return [text.replace(END, "$") for text in result.marked]

    assert scored("pairs", chosen="b", rejected="c") == [f"[a]{empty}«b$»", f"[a]{empty}«c$»"]
    assert scored("labelled", completion="b", label=True) == [f"[a]{empty}«b$»"]
    # Here the thought is what tells the sides apart.
    assert scored("pairs", chosen=reasoned[1:], rejected="b")[1] == f"[a]«{empty}b$»"


@pytest.mark.parametrize(("turns", "option"), [([SYSTEM], None), ([], "S")])
def test_a_reward_model_sees_a_system_prompt_that_only_an_open_question_shows(turns, option):
    """As in Mistral-Nemo."""
    question = "{{ messages[0].content + ':' if loop.last and messages[0].role == 'system' }}" + TEXT
    tokenizer = make_tokenizer(template(TEXT + END + ".", question=question, system=""))
    whole = ChatTemplate(tokenizer, system=option).whole(turns + chat("a", "b", "c", "d"), None)
    assert whole == f"[a]b{END}.[S:c]d{END}."


def test_ids_are_made_up_where_the_template_insists_on_nine_characters(encode):
    """As in Mistral-Nemo."""

    def checked(value):
        return f"{{{{ {value} if {value} and {value} | length == 9 else raise_exception('bad id') }}}}"

    calls = CALLS.replace("({{ c.function.name }}", "{{ c.function.name }}(" + checked("c.id"))
    source = template(TEXT + calls + END, result=TEXT + checked("m.tool_call_id"))
    assert encode(source, calling("f", ids=["123456789"])) == ["[a]«f(123456789)$»{F123456789}«b$»"]
    without_ids = calling("f", "g")
    out_of_order = calling("f", "g", ids=["call_1", "call_2"])
    out_of_order[2:4] = out_of_order[3:1:-1]
    for messages in (without_ids, out_of_order):
        (text,) = encode(source, messages)
        first, second = text.partition("«f(")[2].partition(")$")[0].split(")g(")
        assert first != second and f"{{F{first}}}" in text and f"{{G{second}}}" in text


def test_results_without_ids_get_their_own_functions_name(encode):
    """As in Gemma 4, which looks the name up by the id."""
    name = (
        "{% for c in messages[1].tool_calls if c.id == m.tool_call_id %}{{ c.function.name if loop.last }}{% endfor %}"
    )
    assert encode(template(TEXT + CALLS + END, result=name + TEXT), calling("f", "g")) == ["[a]«(f)(g)$»{fF}{gG}«b$»"]


@pytest.mark.parametrize("shown_beside_calls", [True, False])
def test_reasoning_is_taken_where_the_template_shows_it(shown_beside_calls, encode):
    """Gemma 4 shows it only beside a call."""
    condition = "m.tool_calls" if shown_beside_calls else "not m.tool_calls"
    source = template(f"{{{{ m.reasoning_content if {condition} }}}}" + TEXT + CALLS + END)
    beside_call = calling("f", reasoning_content="T")
    in_answer = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "T"}]
    shown, dropped = (beside_call, in_answer) if shown_beside_calls else (in_answer, beside_call)
    assert encode(source, shown)[0].startswith("[a]«T")
    with pytest.raises(UserError, match="would drop `reasoning_content`"):
        encode(source, dropped)


def test_a_call_ends_in_the_token_that_announces_its_result(encode):
    """As in GLM-4.5, which closes no turn. Here <|endoftext|> stands for its <|observation|>."""
    source = template(TEXT + CALLS).replace("{{ '{' }}", "<|endoftext|>{{ '{' }}")
    assert encode(source, calling("f")) == ["[a]«(f)<|endoftext|>»{F}«b$»"]
    also_for_questions = source.replace("[" + TEXT, "<|endoftext|>[" + TEXT)
    assert encode(also_for_questions, calling("f"))[0].endswith("«(f)$»")


def test_reasoning_content_is_trained_like_the_same_thought_in_the_text(encode):
    """As in R1-Distill. A template that knows no thoughts, or whose prompt has closed the thought, refuses it."""
    stripping = "{{ m.content.split('</think>')[-1].strip() }}" + END
    field = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "T"}]
    source = template(stripping, prompt="<think>\n")
    assert encode(source, field) == encode(source, chat("a", "<think>\nT\n</think>\n\nb"))
    assert encode(source, field) == ["[a]<think>\n«T\n</think>\n\nb$»"]
    for other in (CHATML, template("</think>" + stripping, prompt="</think>")):
        with pytest.raises(UserError, match="would drop `reasoning_content`"):
            encode(other, field)


def test_a_system_prompt_that_looks_like_a_call_for_the_date_stays_text():
    """Also in the exported template, whether transformers renders it or a later run does."""
    system = "Use strftime_now('%Y')"
    ours = ChatTemplate(make_tokenizer(), system=system)
    exported = make_tokenizer(ours.source)
    for render in (ours.render, ChatTemplate(exported).render):
        assert render(chat("a")).startswith(f"<|im_start|>system\n{system}{END}")
    assert system in exported.apply_chat_template(chat("a"), tokenize=False)


@pytest.mark.parametrize("name", ["plain_answers", "parallel_calls"])
def test_a_run_of_the_first_release_goes_on_with_its_examples(name, tmp_path):
    """Today the plain answers are encoded otherwise, and the calls are refused. The losses are that release's."""
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    paths = {"config": folder / "config.yaml", "train_data": STORED / f"{name}.jsonl", "model": STORED / "model"}
    resumed = run(LLM, folder, **paths)
    assert "began with an earlier release" in resumed.console
    assert resumed.series("loss")[4] == pytest.approx(json.loads((STORED / "expected.json").read_text())[name], 1e-4)
    anew = run(LLM, tmp_path / "new", expect=2 if name == "parallel_calls" else 0, train_empty_thought=False, **paths)
    assert ("second tool call" if name == "parallel_calls" else "</think>\n\n«") in anew.console
