"""What the readers of pictures' labels share: checked coordinates and sizes, and an account of a record's keys."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from data_prep.rows import BadRow
from data_prep.tables import plain_name

_LARGEST_COORDINATE = 1e7
_MOST_KEYS_NAMED = 20


def coordinates(value: Any, what: str) -> np.ndarray:
    """Turns nested lists of numbers into floats."""
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(np.nan)
    if numbers.ndim == 0 or not (np.abs(numbers) < _LARGEST_COORDINATE).all():
        raise BadRow(f"{what} must be a list of finite numbers, not {str(value)[:60]}")
    return numbers


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    if not width or not height:
        return None
    size = coordinates([width, height], "the width and height")
    if size.shape != (2,) or (size <= 0).any():
        raise BadRow(f"a picture cannot be {width} by {height}")
    return float(size[0]), float(size[1])


class Fields:
    """A JSON object, whatever the letter case of its keys. It remembers which keys were read."""

    def __init__(self, content: Any, what: str) -> None:
        if not isinstance(content, Mapping):
            raise BadRow(f"expected {what} as a JSON object, not {str(content)[:60]}")
        self._what = what
        self._values = with_plain_keys(list(content.items()))
        self._read: set[str] = set()

    def has(self, *keys: str) -> bool:
        return any(key in self._values for key in keys)

    def take(self, *keys: str) -> Any:
        """Gives the value of the first of these keys that has one, or None."""
        for key in keys:
            if self._values.get(key) is not None:
                self._read.add(key)
                return self._values[key]
        return None

    def take_list(self, *keys: str) -> list[Any]:
        value = self.take(*keys)
        if value is None:
            return []
        if not isinstance(value, list):
            raise BadRow(f"`{keys[0]}` must be a list, not {str(value)[:60]}")
        return value

    def key_names(self) -> str:
        return ", ".join(self._values)[:100] or "no keys"

    def unread(self) -> list[str]:
        """Gives a warning for each key that holds something and was not read."""
        keys = [key for key, value in self._values.items() if key not in self._read and value not in (None, "", [], {})]
        return [f"the key `{key[:50]}` of {self._what} is not used" for key in keys[:_MOST_KEYS_NAMED]]


def with_plain_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key that has two values, of which a dict would keep the last without a word."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        earlier = values.setdefault(plain_name(key), value)
        if earlier is not value and earlier != value:
            raise BadRow(f"the key `{key[:50]}` appears twice, with different values")
    return values
