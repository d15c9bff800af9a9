"""Shows what the model is about to be trained on."""

import itertools
import logging
import re
from typing import Any

from data_prep.llm.collator import sides, trained_mask
from data_prep.prepared import SPLITS

logger = logging.getLogger(__name__)
_LONGEST_RUN = 600
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def marked_text(row: dict[str, Any], tokenizer: Any) -> str:
    """The row as text, with its trained tokens in «»."""
    runs = []
    for is_trained, pairs in itertools.groupby(
        zip(trained_mask(row), row["tokens"], strict=True), lambda pair: pair[0]
    ):
        text = tokenizer.decode([token for _, token in pairs], clean_up_tokenization_spaces=False)
        if len(text) > _LONGEST_RUN:
            text = f"{text[: _LONGEST_RUN // 2]} [...] {text[-_LONGEST_RUN // 2 :]}"
        runs.append(f"«{text}»" if is_trained else text)
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], "".join(runs))  # data must not steer the terminal


def log_data(report: dict[str, Any], first_row: dict[str, Any], tokenizer: Any) -> None:
    texts = "\n\nis preferred to\n\n".join(marked_text(side, tokenizer) for side in sides(first_row))
    logger.info("%s%s:\n%s", first_row["id"], ", with the trained tokens in «»" if first_row["trained"] else "", texts)
    for source in report["sources"]:
        if source["rows_not_drawn"] or source["rows_with_repeats"] > source["rows"]:
            logger.info("%(name)s: %(rows_with_repeats)d rows drawn from %(rows)d", source)
    for split in filter(report.__contains__, SPLITS):
        if trained := report[split]["trained_tokens"]:
            logger.info("%s: %d examples with %d trained tokens", split, report[split]["examples"], trained)
        if cut := report[split]["cut"]:
            logger.warning("%s: %d row(s) were cut. The first is %s: %s", split, len(cut), *cut[0].values())
    empty_thoughts = report.get("train", {}).get("rows_with_empty_thought")
    if empty_thoughts:
        logger.warning(
            "%d row(s) have an answer without reasoning, before which the chat template puts an empty thought. "
            "Training on it teaches the model not to think: see docs/llm-data.md, on reasoning",
            empty_thoughts,
        )
    if shared := report.get("eval", {}).get("rows_also_in_train"):
        logger.warning("%d row(s) of --eval_data are in --train_data too", shared)
    if unused := report["other_columns"]:
        logger.info("Other columns: %s", ", ".join(unused[:20]))
