"""Pre-trains or fine-tunes any transformers causal language model, in full or with an adapter.

accelerate launch scripts/train_llm.py        # a small model on the built-in sample
accelerate launch scripts/train_llm.py --model HuggingFaceTB/SmolLM2-135M-Instruct --train_data my_chats.jsonl
"""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from data_prep.llm.collator import collate
from modeling.llm.adalora import orthogonality_loss
from modeling.llm.template import LossScale
from scripts.llm.data import load_data
from scripts.llm.model import TunedModel, open_source
from scripts.llm.options import LanguageModelOptions
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, Sums, Task
from training.train import train
from trainyard.errors import UserError
from trainyard.run_folder import FINAL

logger = logging.getLogger(__name__)
_self_cognition = partial(option, group="self-cognition")
DEMO = {"num_train_epochs": 30.0, "global_batch_size": 8, "logging_steps": 50, "eval_steps": 150}


@dataclass
class Options(LanguageModelOptions):
    stage: Literal["pt", "sft"] = option("sft", "pt trains on every token, sft on the assistant's turns")
    loss_scale: LossScale = option("default", "For sft: every assistant turn, the last one, or all tokens")
    neftune_noise_alpha: float = option(0.0, "NEFTune: noise on the embeddings, often 5 to 15", at_least=0)

    model_name: list[str] = _self_cognition([], "The name to teach the model: one, or Chinese and English")
    model_author: list[str] = _self_cognition([], "Who made it: one name, or Chinese and English")
    self_cognition_rows: int | None = _self_cognition(
        None, "Rows to mix in (default: a tenth as many as the others, from the set's 45 to 500)", at_least=1
    )

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        is_demo = not (given.get("model") or given.get("train_data"))
        return {**super().defaults_for(given), **(DEMO if is_demo else {})}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage == "pt" and self.loss_scale == "last_round":
            raise UserError("--loss_scale last_round needs --stage sft")
        if self.model_name or self.model_author or self.self_cognition_rows:
            for flag, names in {"model_name": self.model_name, "model_author": self.model_author}.items():
                if len(names) not in (1, 2) or not all(map(str.strip, names)):
                    raise UserError(f"self-cognition needs --{flag}: one value, or two for Chinese and English")


def loss_weights(options: Options, tuned: TunedModel) -> dict[str, float]:
    orthogonality = options.adalora_orth_reg_weight if options.train_type == "adalora" and not options.eval_only else 0
    others = {"router_loss": tuned.router_loss_weight, "orthogonality_loss": orthogonality}
    others = {name: weight for name, weight in others.items() if weight}
    return {"token_loss" if others else "loss": 1.0, **others}


def collate_with_counts(rows: list[dict[str, Any]], _: list[np.random.Generator], terms: list[str]) -> Batch:
    batch = collate(rows)
    counts = {"router_loss": len(batch["tokens"]), "orthogonality_loss": len(rows)}
    return {**batch, "counts": {name: counts.get(name, len(batch["targets"])) for name in (*terms, "accuracy")}}


def compute_loss(model: Any, batch: Batch, tuned: TunedModel, neftune_alpha: float, terms: list[str]) -> Sums:
    loss, hits, router_loss = replace(tuned.forward, neftune_alpha=neftune_alpha).loss(model, batch)
    sums = {terms[0]: loss, "accuracy": hits}
    if "router_loss" in terms:
        sums["router_loss"] = router_loss
    if "orthogonality_loss" in terms:
        sums["orthogonality_loss"] = orthogonality_loss(model) * len(batch["lengths"])
    return sums


def main(run: Run[Options]) -> None:
    options = run.options
    source = open_source(run)
    tuned = TunedModel(run, source)
    identity = {name: getattr(options, name) for name in ("model_name", "model_author", "self_cognition_rows")}
    data = load_data(
        run,
        source,
        loss_scale="all" if options.stage == "pt" else options.loss_scale,
        **({} if options.eval_only and options.eval_data else identity),
    )
    weights = loss_weights(options, tuned)
    is_stand_alone = options.merge_lora or not tuned.is_adapter
    loader = "transformers.AutoModelForCausalLM" if is_stand_alone else "peft.AutoPeftModelForCausalLM"
    task = Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        collate=partial(collate_with_counts, terms=list(weights)),
        build_model=tuned.build,
        compute_loss=partial(compute_loss, tuned=tuned, neftune_alpha=options.neftune_noise_alpha, terms=list(weights)),
        export=partial(tuned.export, template=data.template),
        loss_weights=weights,
        description=f"A causal language model. Open it with `{loader}.from_pretrained`.",
        update_rule=tuned.update_rule,
        exports_frozen=not tuned.is_adapter,
        export_settings={"merge_lora": options.merge_lora, "export_dtype": options.export_dtype},
    )
    train(run, task)
    if run.folder.finished:
        logger.info("Try it with: generate_text.py --model %s", shlex.quote(str(run.path / FINAL)))


if __name__ == "__main__":
    run_script(Options, main, __doc__)
