"""The accuracy reward gives 1 to right answers and 0 to wrong ones, and preparation names hopeless solutions."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep.llm import answer_checking
from llm_training.generation import rewards
from trainyard.errors import UserError


@pytest.mark.parametrize(
    ("completion", "solution", "is_right"),
    [
        ("48 + 24 = 72.", "48/2 = 24\n#### 72", True),
        ("It is $1,200.50", 1200.5, True),
        ("From 10-5", "-5", False),
        ("so x = -5", "-5", True),
        ("72, or rather 172", "72", False),
        ("<think>72</think><answer>no idea</answer>", "72", False),
        (r"So \boxed{\frac{1}{2}} of 3", r"hence \boxed{\frac{1}{2}}.", True),
        ("paris.", ["Lyon", "Paris"], True),
        ("not Paris", "Paris", False),
        ("0", 0, True),
        (r"\boxed{.5}", "0.5", True),
        (r"\boxed{\sqrt{2}}", "2", False),
        ("<answer>3 or 4</answer>", "4", False),
        ("It is 1/2", "2", False),
        (r"\boxed{12}", "Five and seven are added.\nHence the answer is 12.", True),
        (r"\boxed{12}", {"style": "rule", "ground_truth": "12"}, True),
        (r"\boxed{\dfrac{3}{4}}", r"\frac{3}{4}", True),
        (r"\boxed{0.75}", r"$\frac34$", True),
        (r"\boxed{(3, 7)}", "(3,7)", True),
        (r"\boxed{(7, 3)}", "(3,7)", False),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
        (r"\boxed{3\pi}", "3", False),
        (r"The area is 3\pi.", "3", False),
        (r"The area is 3\pi.", r"3\pi", True),
        ("It is \u22128", "8", False),
        ("It is \u22128", "-8", True),
        ("You owe -$8", "8", False),
        ("You owe -$8", "-8", True),
        ("<answer>72 clips</answer>", "72", True),
        ("<answer>5 million</answer>", "5", False),
        (r"\boxed{12 000}", "12000", True),
        (r"\boxed{12 000}", "0", False),
        (r"\boxed{1e3}", 1000, True),
        (r"\boxed{0.00000011}", 1.2e-07, False),
        ("#### Step 2\nWe add 3 and 4, and get 7.", "7", True),
        ("<answer>silent</answer>", "listen", False),
        ("<answer>on</answer>", "no", False),
        (r"\boxed{\text{(B)}}", "B", True),
        ("The answer is Lyon.", "lyon", True),
        ("<answer>2024-05-01</answer>", "2024-01-05", False),
        ("<answer>6:15</answer>", "12:30", False),
        ("答案是7。", "7", True),
        ("", "7", False),
        ("She pays $5 + $7 = $12, and so keeps $8.", "8", True),
        ("The sum is 3 + 4", "4", False),
        (r"We get $\frac{6}{2}$", "3", True),
    ],
)
def test_accuracy(completion, solution, is_right):
    assert rewards.accuracy([completion], solution=[solution]) == [is_right]


def test_an_answer_that_takes_forever_scores_zero(monkeypatch):
    monkeypatch.setattr(answer_checking, "TIMEOUT_SECONDS", 1)
    start = time.monotonic()
    assert rewards.accuracy([r"\boxed{9^{9^{9^9}}}"], answer=["1"]) == [0]
    assert time.monotonic() - start < 30


def test_it_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards.accuracy, [r"\boxed{\frac{2}{14}}"], answer=["1/7"]).result() == [1]


def test_solutions_that_nothing_can_match_are_reported(prepared):
    solutions = ["We add the two wagons to the other two, and count four of them.", r"Adding gives \boxed{4}.", "Oslo"]
    rows = [{"problem": "How many?", "solution": solution} for solution in solutions]
    rows.append({"problem": "How many?", "reward_model": {"ground_truth": "4"}})
    settings = {"purpose": "prompts", "needs_one_of": rewards.SOLUTION_COLUMNS}
    (row,) = prepared(*rows, **settings).report["train"]["left_out"]
    assert "no completion will match" in row["reason"]
    assert (row["place"][-2:], row["kind"]) == (":1", "filtered")
    with pytest.raises(UserError, match="jsonl:1: `answer` holds no text"):
        prepared({"problem": "How many?", "answer": {"tests": ["f() == 4"]}}, **settings)
