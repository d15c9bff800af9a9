"""The type of an array in the API. Type checkers read `arrays.pyi`, so importing Trainyard does not load numpy."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
