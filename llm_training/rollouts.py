"""What GRPO and PPO do before a step: sample completions, reward them, and ask the reference model about them."""

import json
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from data_prep.llm.collator import Row, extra
from llm_training.data import load_data
from llm_training.judge import Judge
from llm_training.loading import load_frozen, open_reference, open_source
from llm_training.model import TunedModel
from llm_training.online_options import OnlineOptions
from llm_training.sampler import Sampler
from modeling.devices import on_device
from modeling.llm.blocks import switch_off_dropout
from modeling.llm.export import end_token_ids
from modeling.llm.forward import Forward, pack
from modeling.llm.rewards import SOLUTION_COLUMNS
from modeling.llm.rollout import Sampling
from training.run import Run
from training.task import Batch, Sums, Task
from trainyard import durable, run_folder
from trainyard.errors import UserError

_SHOWN_COMPLETIONS = 32
_THOUGHT_OPENING_TOKENS = 9  # enough for `<think>` and two line breaks, even as single bytes


class Rollouts:
    """Frozen models hang in the policy's `companions`, so that ZeRO-3 shards them too. They are never saved."""

    def __init__(self, run: Run[Any], copies: int, needs_reference: bool) -> None:
        options: OnlineOptions = run.options
        self._run, self._options, self._copies, self._needs_reference = run, options, copies, needs_reference
        if options.ref_model and not needs_reference:
            raise UserError("--ref_model does nothing while the weight of the KL is 0")
        self._judge = Judge(run)
        self._source = open_source(run)
        self._reference = open_reference(run, self._source) if needs_reference else None
        self.tuned = TunedModel(run, self._source, without_dropout=True)
        needed = SOLUTION_COLUMNS if "accuracy" in options.reward_funcs else ()
        self._data = load_data(run, self._source, "prompts", room=options.max_completion_length, needs_one_of=needed)
        self._judge.check_columns(self._data.report["other_columns"])
        self._shown_step = 0

    def task(self, loss_weights: dict[str, float], **script_parts: Any) -> Task:
        for split in filter(None, (self._data.train, self._data.eval)):  # a prompt is computed once for its copies
            split.lengths = split.lengths + self._copies * self._options.max_completion_length
        # Much of a step is sampling, which waits for memory and not for arithmetic, so no `mfu` is logged.
        parts = {
            "collate": _collate,
            "build_model": self.build,
            "throughput_unit": "samples",
            "flops": None,
        }
        return self.tuned.task(self._data, loss_weights, **{**parts, **script_parts})

    def build(self) -> Any:
        options, model, companions = self._options, self.tuned.build(), nn.ModuleDict()
        base_is_start = not (self._source.adapter or "pissa" in options.init_weights or options.lora_bias != "none")
        reference = self._reference
        if self._needs_reference and not reference and not (hasattr(model, "disable_adapter") and base_is_start):
            reference = self._source  # otherwise, switching the adapter off gives it
        if reference:
            companions["reference"], self._reference_forward = load_frozen(self._run, reference, self.tuned.is_sharded)
        if self._judge.reward_model:
            companions["judge"] = self._judge.reward_model.build(self.tuned.is_sharded)
        switch_off_dropout(companions)
        model.companions = companions
        end_tokens = end_token_ids(model.generation_config, self._source.tokenizer, self._data.template)
        self._sampling = Sampling(
            options.max_completion_length, end_tokens, options.temperature, options.top_p, options.top_k
        )
        self._sample = Sampler(self._run, model, self.tuned.cached_attention, self._sampling)
        return model

    def roll_out(self, model: Any, prompts: Batch) -> Batch:
        """The packed prompts and completions, with their `rewards`, and `reference` log-probabilities if needed."""
        world = self._run.world
        rows = [row for row in prompts["rows"] for _ in range(self._copies)]
        is_rehearsal = prompts.get("is_rehearsal", False)
        completions = self._sample(model, [row["tokens"] for row in prompts["rows"]], self._copies, is_rehearsal)
        if is_rehearsal:
            # Completions of full length, since a policy's may grow that long as it trains.
            shape = (len(rows), self._options.max_completion_length)
            completions = torch.randint(self._source.setting("vocab_size"), shape).tolist()
        tokens = [np.array(row["tokens"] + completion) for row, completion in zip(rows, completions, strict=True)]
        written = [np.arange(len(whole)) >= len(row["tokens"]) for whole, row in zip(tokens, rows, strict=True)]
        batch = on_device(pack(tokens, written), world.device)

        ended = [completion[-1] in self._sampling.end_tokens for completion in completions]
        bodies = [
            completion[: -1 if has_ended else None] for completion, has_ended in zip(completions, ended, strict=True)
        ]
        texts = [self._text_of(row["tokens"], body) for row, body in zip(rows, bodies, strict=True)]
        if is_rehearsal:  # a user's reward function may be slow, or cost money
            rewards = {"reward": torch.zeros(len(rows), device=world.device)}
        else:
            rewards = self._judge([extra(row) for row in rows], bodies, texts)
        batch["rewards"] = rewards["reward"]
        batch["has_ended"] = torch.tensor(ended, device=world.device)
        sizes = torch.tensor(batch["targets_per_row"], device=world.device)
        batch["metrics"] = {**rewards, "completion_length": sizes, "cut_off": ~batch["has_ended"]}
        if self._needs_reference:
            batch["reference"] = self._ask_reference(model, batch)
        self._show(prompts["step"], rows, texts, batch["metrics"])
        return batch

    def log_probs(
        self, model: Any, batch: Batch, forward: Forward | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Of the completions' tokens; then the states that they came from, and the experts' balance loss."""
        forward = forward or self.tuned.forward
        states, router_loss = forward.states(model, batch)
        return forward.log_probs(model, states, batch["targets"], self._options.temperature), states, router_loss

    def counts(self, batch: Batch, *per_token: str) -> dict[str, float]:
        per_completion = dict.fromkeys(batch["metrics"], len(batch["lengths"]))
        return self.tuned.counts(batch, **dict.fromkeys(per_token, len(batch["targets"])), **per_completion)

    def sums(self, model: Any, batch: Batch, router_loss: torch.Tensor, **per_token: torch.Tensor) -> Sums:
        sums = {name: values.sum() for name, values in {**per_token, **batch["metrics"]}.items()}
        return self.tuned.sums(model, batch, router_loss, **sums)

    def _text_of(self, prompt: list[int], completion: list[int]) -> str:
        """With the `<think>` that some templates put into the prompt."""
        decode = partial(self._source.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode(completion)
        if decode(prompt[-_THOUGHT_OPENING_TOKENS:]).rstrip().endswith("<think>"):
            return "<think>" + text
        return text

    def _ask_reference(self, model: Any, batch: Batch) -> torch.Tensor:
        if "reference" in model.companions:
            return self.log_probs(model.companions["reference"], batch, self._reference_forward)[0]
        with model.disable_adapter():
            return self.log_probs(model, batch)[0]

    def _show(self, step: int | None, rows: list[Row], texts: list[str], metrics: dict[str, torch.Tensor]) -> None:
        """A file for each step, so that a resumed run repeats none."""
        interval = self._options.logging_steps
        is_due = step in (1, self._run.total_steps) or (step and interval and step % interval == 0)
        if not (step and is_due and self._run.world.is_main) or step == self._shown_step:
            return
        self._shown_step, lines = step, []
        for index, (row, text) in enumerate(zip(rows[:_SHOWN_COMPLETIONS], texts, strict=False)):
            shown = {"id": row["id"], "prompt": extra(row)["messages"][-1]["content"], "completion": text}
            lines.append(
                json.dumps(shown | {name: own[index].item() for name, own in metrics.items()}, ensure_ascii=False)
            )
        (folder := self._run.path / run_folder.COMPLETIONS).mkdir(exist_ok=True)
        durable.write_text(folder / f"step-{step}.jsonl", "\n".join(lines) + "\n")


def _collate(rows: list[Row], _: list[np.random.Generator]) -> Batch:
    return {"rows": rows}
