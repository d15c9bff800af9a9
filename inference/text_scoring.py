"""Scores a model's answers to the questions of a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from data_prep.llm.questions import Question
from llm_training.reward_functions import RewardFunction, reward_arguments
from modeling.llm.text_scores import exact_match, rouge_l


@dataclass
class Answer:
    text: str
    tokens: list[int]
    has_ended: bool
    scores: dict[str, float] = field(default_factory=dict)


def add_scores(
    questions: Sequence[Question], answers: Sequence[Answer], rewards: Sequence[RewardFunction], max_new_tokens: int
) -> None:
    """A reward function is called as in GRPO, once with all rows."""
    for question, answer in zip(questions, answers, strict=True):
        if question.references:
            answer.scores["exact_match"] = exact_match(answer.text, question.references)
            answer.scores["rouge_l"] = rouge_l(answer.text, question.references)
    arguments = reward_arguments(
        conversations=[question.messages for question in questions],
        columns=[question.columns for question in questions],
        texts=[answer.text for answer in answers],
        tokens=[answer.tokens for answer in answers],
        max_completion_length=max_new_tokens,
    )
    for reward in rewards:
        for answer, value in zip(answers, reward(arguments), strict=True):
            answer.scores[f"reward_{reward.name}"] = value


def columns_of(questions: Sequence[Question]) -> list[str]:
    return sorted({name for question in questions for name in question.columns})


def mean_scores(answers: Sequence[Answer]) -> dict[str, float]:
    """Each mean is over the rows that have that score."""
    names = dict.fromkeys(name for answer in answers for name in answer.scores)
    return {name: fmean(answer.scores[name] for answer in answers if name in answer.scores) for name in names}
