"""Parquet and Arrow files. The number in a place is the row, counted from 1."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.rows import LeftOut
from data_prep.tables.record import Records, make_record, plain_name
from trainyard.errors import DataError


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def parquet_columns(path: Path) -> list[str]:
    """By `plain_name`. An unreadable file has none, and `read_parquet` says what is wrong with it."""
    try:
        return [plain_name(name) for name in pq.read_schema(path).names]
    except (pa.ArrowException, OSError, UnicodeError):
        return []


def read_parquet(path: Path, columns: Collection[str] | None = None) -> Records:
    """Only the `columns` that the file has are read. Whoever names them reports the others."""
    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            present = [name for name in file.schema_arrow.names if columns is None or plain_name(name) in columns]
            for batch in file.iter_batches(batch_size=64, columns=present, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield make_record(f"{path}:{number}", row)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        yield LeftOut(f"{path}:{number + 1}", f"the Parquet file is unreadable from here on: {error}")


def read_arrow(path: Path, shown: str) -> Records:
    """A file of the `datasets` library. `shown` stands for it in places."""
    from datasets import Audio, Dataset, Image, Video

    try:
        dataset = Dataset.from_file(str(path))
        for name, feature in dataset.features.items():
            if isinstance(feature, Audio | Image | Video):  # decoding them would need further packages
                dataset = dataset.cast_column(name, replace(feature, decode=False))
        for number, row in enumerate(dataset, 1):
            yield make_record(f"{shown}:{number}", row)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is not an Arrow file of the datasets library: {error}") from None
