import logging
from typing import Any

from data_prep.llm.summary import log_report, show_example

_logger = logging.getLogger("data_prep.llm.summary")


def log_data(report: dict[str, Any], first_row: dict[str, Any], tokenizer: Any) -> None:
    """The core now prints the first example, from `Task.show_example`."""
    legend = ", with the trained tokens in «»" if first_row["trained"] else ""
    _logger.info("%s%s:\n%s", first_row["id"], legend, show_example(first_row, tokenizer)["marked"])
    log_report(report)
