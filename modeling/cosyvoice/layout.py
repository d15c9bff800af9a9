"""How text and speech tokens are interleaved into one sequence, and several sequences into one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modeling.cosyvoice.config import CosyVoiceConfig

MARKER, TEXT, SPEECH = range(3)  # the three embedding tables
START, TASK = range(2)  # the markers
IGNORED = -1


@dataclass
class TokenSequence:
    """One sequence. Targets are aligned with inputs: there is no further shift."""

    tables: list[int]
    inputs: list[int]
    targets: list[int]


def allows_bistream(text_length: int, speech_length: int, config: CosyVoiceConfig) -> bool:
    text_block, speech_block = config.mix_ratio
    return speech_length * text_block > text_length * speech_block


def _marker(marker: int, config: CosyVoiceConfig) -> tuple[int, int]:
    """Its table and its row there. CosyVoice3 keeps the markers in the speech table, on both sides of the end token."""
    if config.version == 3:
        return SPEECH, config.end_token + (-1 if marker == START else 1)
    return MARKER, marker


def lay_out(
    text: Sequence[int], speech: Sequence[int], bistream: bool, config: CosyVoiceConfig, instruction: Sequence[int] = ()
) -> TokenSequence:
    """START, the instruction, in bistream full blocks of text and speech, the other text, TASK, the other speech."""
    text_block, speech_block = config.mix_ratio
    blocks = len(text) // text_block if bistream else 0
    start_table, start = _marker(START, config)
    task_table, task = _marker(TASK, config)
    sequence = TokenSequence(
        [start_table] + [TEXT] * len(instruction), [start, *instruction], [IGNORED] * (1 + len(instruction))
    )

    def add(lead_tables: list[int], lead: list[int], spoken: Sequence[int], closing: int) -> None:
        sequence.tables += lead_tables + [SPEECH] * len(spoken)
        sequence.inputs += [*lead, *spoken]
        sequence.targets += [IGNORED] * (len(lead) - 1) + [*spoken, closing]

    for block in range(blocks):
        lead = list(text[block * text_block : (block + 1) * text_block])
        add([TEXT] * text_block, lead, speech[block * speech_block : (block + 1) * speech_block], config.fill_token)
    rest = text[blocks * text_block :]
    add([TEXT] * len(rest) + [task_table], [*rest, task], speech[blocks * speech_block :], config.end_token)
    return sequence


def pack(sequences: Sequence[TokenSequence]) -> dict[str, Any]:
    """Sequences end to end, with every index worked out here so that the model never waits for a GPU."""
    tables = np.concatenate([sequence.tables for sequence in sequences])
    inputs = np.concatenate([sequence.inputs for sequence in sequences])
    targets = np.concatenate([sequence.targets for sequence in sequences])
    lengths = [len(sequence.inputs) for sequence in sequences]
    scored = np.flatnonzero(targets != IGNORED)
    arrays = {
        "marker_ids": inputs[tables == MARKER],
        "text_ids": inputs[tables == TEXT],
        "speech_ids": inputs[tables == SPEECH],
        "order": np.argsort(np.argsort(tables, kind="stable")),  # where each position sits among the three above
        "position_ids": np.concatenate([np.arange(length) for length in lengths]),
        "scored": scored,
        "targets": targets[scored],
    }
    return {**{name: torch.from_numpy(array).long() for name, array in arrays.items()}, "lengths": lengths}
