"""Makes the data for `train_cosyvoice.py --method dpo`: beside each recording, the model's own reading of its text.

python scripts/make_rejected_tokens.py --model outputs/train_cosyvoice/final --input my_corpus --output pairs.jsonl
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import numpy as np
import torch
from tqdm import tqdm

from data_prep.cosyvoice.pairs import pair_line, prepare_chosen
from data_prep.cosyvoice.passes import DataSettings
from exporting.on_demand import as_model
from inference.cosyvoice.decoding import Request, generate_many
from inference.read_files import check_none_is_replaced, files_of_checkpoint, files_of_model
from modeling.cosyvoice import MODEL_FILES, CosyVoiceFolder, CosyVoiceLM
from modeling.devices import best_device
from training.command_line import option, run_command
from trainyard import UserError
from trainyard.outputs import check_free, resuming, writing

Row = dict[str, Any]
LONGEST_SHARE = 3  # of the recording's length, which is enough to show a reading that does not end


@dataclass
class Options:
    model: str = option("", "The model that DPO will start from", is_path=True)
    input: list[str] = option([], "Files or folders, as for --train_data", is_path=True)
    output: str = option("pairs.jsonl", "The JSONL file to write")
    overwrite: bool = option(False, "Replace the output if it exists")
    seed: int = option(0, "Another seed gives other readings", at_least=0, at_most=2**32 - 1)
    batch_size: int = option(32, "Texts that are read at once", at_least=1)
    cuda_graph: bool = option(True, "On a GPU, replay each token's kernels from a CUDA graph")
    speech_token_source: Literal["auto", "data", "audio"] = option("auto", "As for train_cosyvoice.py")
    speaker_from_folder: int = option(0, "As for train_cosyvoice.py", at_least=0)
    columns: list[str] = option([], "What a table's columns hold, such as words=text or 2=text; NAME=_ ignores one")
    audio_dir: str | None = option(None, "Where a table's recordings are, if elsewhere", is_path=True)
    on_bad_rows: Literal["error", "skip"] = option("error", "What a malformed row does")
    cache_dir: str | None = option(None, "Prepared data; default: as for training", is_path=True)
    max_left_out_share: float = option(0.1, "As for train_cosyvoice.py", at_least=0, at_most=1)

    def __post_init__(self) -> None:
        if not (self.model and self.input):
            raise UserError("--model and --input are needed")
        if not self.output.lower().endswith(".jsonl"):
            raise UserError("--output must end in .jsonl")


def read_again(model: CosyVoiceLM, rows: Sequence[Row], first_position: int, options: Options) -> list[list[int]]:
    """A row's draws follow from the seed and its position, so neither the batch size nor a kill changes them."""
    requests = []
    for position, row in enumerate(rows, first_position):
        generator = torch.Generator().manual_seed(int(np.random.default_rng([options.seed, position]).integers(2**32)))
        instruction = row["instruction_tokens"] or ()
        requests.append(
            Request(row["text_tokens"], generator, instruction, (), LONGEST_SHARE * len(row["speech_tokens"]))
        )
    return generate_many(model, requests, options.cuda_graph)


def check_output(output: Path, options: Options, source: CosyVoiceFolder) -> None:
    assert source.weights_file is not None
    model_files = [*files_of_model(source.weights_file, MODEL_FILES), *files_of_checkpoint(options.model)]
    check_none_is_replaced([output], {"--input": options.input, "--model": model_files})
    for folder in (Path(name).expanduser() for name in options.input):
        if folder.is_dir() and output.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{output} lies in {folder}, and would be read as its data. Choose another --output")
    check_free(output, options.overwrite)


def data_settings(options: Options) -> DataSettings:
    return DataSettings(
        options.input,
        eval_ratio=0,
        skip_bad_rows=options.on_bad_rows == "skip",
        speech_token_source=options.speech_token_source,
        speaker_from_folder=options.speaker_from_folder,
        columns=options.columns,
        audio_dir=options.audio_dir,
    )


def main(options: Options) -> None:
    output = Path(options.output).expanduser()
    source = CosyVoiceFolder.open(as_model(options.model))
    check_output(output, options, source)
    data = prepare_chosen(data_settings(options), source, options.cache_dir, options.max_left_out_share)
    job = {
        "--input": data.fingerprint,
        "--model": [source.fingerprint_weights(), asdict(source.config)],
        "--seed": options.seed,
    }
    total = len(data.rows)
    with resuming(output, job, options.overwrite) as progress:
        model = source.build_model().to(best_device()).eval()
        with tqdm(total=total, initial=len(progress.results), disable=None) as bar:
            for first in range(len(progress.results), total, options.batch_size):
                rows = [data.rows[position] for position in range(first, min(first + options.batch_size, total))]
                for position, rejected in enumerate(read_again(model, rows, first, options), first):
                    progress.add({str(position): json.dumps(rejected)})  # As text, tokens take a sixth of the memory.
                bar.update(len(rows))
        with writing(output, options.overwrite) as draft, draft.open("w", encoding="utf-8") as file:
            for position in range(total):
                file.write(pair_line(data.rows[position], json.loads(progress.results[str(position)]), source))
    print(f"Wrote {total} pairs to {output}")


if __name__ == "__main__":
    run_command(Options, main, __doc__)
