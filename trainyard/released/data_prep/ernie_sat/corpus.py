from collections.abc import Iterator, Sequence
from pathlib import Path

from data_prep.cache import Watch
from data_prep.ernie_sat.corpus import CorpusReader, Recording
from data_prep.rows import LeftOut
from data_prep.speech.reading import Reading


def read_recordings(source: Path, elsewhere: Sequence[str], watch: Watch) -> Iterator[Recording | LeftOut]:
    yield from CorpusReader(elsewhere, watch).read(source, Reading(takes_instructions=False))
