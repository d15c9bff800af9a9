"""How GRPO and PPO get their batches: they sample completions, reward them, and ask the reference model about them."""

import json
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from data_prep.llm.chat.template import ChatTemplate
from data_prep.llm.collator import Row, extra
from data_prep.llm.solutions import SOLUTION_COLUMNS
from llm_training.data import TextData, load_data
from llm_training.generation.dynamic_cache import Sampling
from llm_training.generation.options import OnlineOptions
from llm_training.generation.sampler import Sampler
from llm_training.generation.scoring import RewardScorer
from llm_training.loading import load_frozen, open_reference
from llm_training.model import TunedModel
from llm_training.model_writing import end_token_ids
from modeling.devices import on_device
from modeling.llm.blocks import switch_off_dropout
from modeling.llm.forward import Forward, pack
from modeling.llm.source import ModelSource
from training.run import Run
from training.task import Batch, Sums
from training.trainer import Trainer
from trainyard import atomic_files, run_folder
from trainyard.errors import UserError

_SHOWN_COMPLETIONS = 32
_THOUGHT_OPENING_TOKENS = 9  # That is enough for `<think>` and two line breaks, even as single bytes.


def load_prompts(run: Run[Any], source: ModelSource, scorer: RewardScorer, copies: int) -> TextData:
    options: OnlineOptions = run.options
    needed = SOLUTION_COLUMNS if "accuracy" in options.reward_funcs else ()
    data = load_data(run, source, "prompts", room=options.max_completion_length, needs_one_of=needed)
    scorer.check_columns(data.report["other_columns"])
    for split in (data.train, data.eval):
        if split:  # A prompt is computed once for all its copies, so only the completions add to its cost.
            split.lengths = split.lengths + copies * options.max_completion_length
    return data


def collate_prompts(rows: list[Row], _generators: list[np.random.Generator]) -> Batch:
    """There are no tensors yet. `Rollouts.generate` makes them."""
    return {"rows": rows}


class Rollouts:
    """Frozen models hang in the policy's `companions`, so that ZeRO-3 shards them too. They are never saved."""

    def __init__(
        self, run: Run[Any], tuned: TunedModel, scorer: RewardScorer, copies: int, with_reference: bool
    ) -> None:
        self._options: OnlineOptions = run.options
        if self._options.ref_model and not with_reference:
            raise UserError("--ref_model does nothing while the weight of the KL is 0")
        self.tuned = tuned
        self._run = run
        self._scorer = scorer
        self._copies = copies
        self._with_reference = with_reference
        self._other_reference = open_reference(run, tuned.source) if with_reference else None
        self._shown_step = 0

    def build_policy(self, template: ChatTemplate | None) -> Any:
        options = self._options
        model = self.tuned.build()
        companions = nn.ModuleDict()
        reference = self._reference_to_load(model)
        if reference:
            companions["reference"], self._reference_forward = load_frozen(self._run, reference, self.tuned.is_sharded)
        if self._scorer.reward_model:
            companions["judge"] = self._scorer.reward_model.build(self.tuned.is_sharded)
        switch_off_dropout(companions)
        model.companions = companions

        end_tokens = end_token_ids(model.generation_config, self.tuned.source.tokenizer, template)
        self._sampling = Sampling(
            options.max_completion_length, end_tokens, options.temperature, options.top_p, options.top_k
        )
        self._sample = Sampler(self._run, model, self.tuned.cached_attention, self._sampling)
        return model

    def _reference_to_load(self, policy: Any) -> ModelSource | None:
        """No second model is needed if switching the adapter off gives the model as it started."""
        if self._other_reference or not self._with_reference:
            return self._other_reference
        options = self._options
        base_differs = self.tuned.source.adapter or "pissa" in options.init_weights or options.lora_bias != "none"
        if hasattr(policy, "disable_adapter") and not base_differs:
            return None
        return self.tuned.source

    def generate(self, model: Any, prompts: Batch, trainer: Trainer) -> Batch:
        """Gives a batch from `pack`, in which the completions' tokens are the targets, and adds these:

        - `rewards`, `has_ended` and `completion_lengths`, as [completions]. A prompt's completions are neighbours.
        - `ref_logps`, as [targets], if there is a reference.
        - `metrics`, which holds [completions] under each name that is to be logged.
        """
        return self._generate(model, prompts["rows"], trainer.step, is_rehearsal=trainer.mode == "rehearsal")

    def _generate(self, model: Any, prompts: list[Row], step: int, is_rehearsal: bool) -> Batch:
        device = self._run.world.device
        rows = [row for row in prompts for _ in range(self._copies)]
        completions = self._sample(model, [row["tokens"] for row in prompts], self._copies, is_rehearsal)
        if is_rehearsal:  # These have the full length, since the policy's may grow that long as it trains.
            shape = (len(rows), self._options.max_completion_length)
            completions = torch.randint(self.tuned.source.setting("vocab_size"), shape).tolist()
        batch = on_device(_pack_completions(rows, completions), device)

        has_ended = [completion[-1] in self._sampling.end_tokens for completion in completions]
        answers = [tokens[:-1] if ended else tokens for tokens, ended in zip(completions, has_ended, strict=True)]
        texts = [self._text_of(row["tokens"], answer) for row, answer in zip(rows, answers, strict=True)]
        if is_rehearsal:  # A user's reward function may be slow, or cost money.
            rewards = {"reward": torch.zeros(len(rows), device=device)}
        else:
            rewards = self._scorer([extra(row) for row in rows], answers, texts)

        batch["rewards"] = rewards["reward"]
        batch["has_ended"] = torch.tensor(has_ended, device=device)
        batch["completion_lengths"] = torch.tensor(batch["targets_per_row"], device=device)
        batch["metrics"] = {**rewards, "completion_length": batch["completion_lengths"], "cut_off": ~batch["has_ended"]}
        if self._with_reference:
            batch["ref_logps"] = self._ask_reference(model, batch)
        if not is_rehearsal and self._is_time_to_show(step):
            self._show(step, rows, texts, batch["metrics"])
        return batch

    def log_probs(
        self, model: Any, batch: Batch, forward: Forward | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gives the log-probabilities as [targets], their hidden states, and the experts' balance loss."""
        forward = forward or self.tuned.forward
        states, router_loss = forward.states(model, batch)
        return forward.log_probs(model, states, batch["targets"], self._options.temperature), states, router_loss

    def _ask_reference(self, model: Any, batch: Batch) -> torch.Tensor:
        if "reference" in model.companions:
            ref_logps, _, _ = self.log_probs(model.companions["reference"], batch, self._reference_forward)
        else:
            with model.disable_adapter():
                ref_logps, _, _ = self.log_probs(model, batch)
        return ref_logps

    def _text_of(self, prompt: list[int], completion: list[int]) -> str:
        """Some templates end the prompt with `<think>`. Reward functions expect it in the completion."""
        decode = partial(self.tuned.source.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode(completion)
        if decode(prompt[-_THOUGHT_OPENING_TOKENS:]).rstrip().endswith("<think>"):
            return "<think>" + text
        return text

    def _is_time_to_show(self, step: int) -> bool:
        is_evaluation = step == 0
        if is_evaluation or step == self._shown_step or not self._run.world.is_main:
            return False
        interval = self._options.logging_steps
        return step in (1, self._run.total_steps) or (interval > 0 and step % interval == 0)

    def _show(self, step: int, rows: list[Row], texts: list[str], metrics: dict[str, torch.Tensor]) -> None:
        """Writes a file for each step, so that a resumed run repeats none."""
        self._shown_step = step
        lines = []
        for index, row in enumerate(rows[:_SHOWN_COMPLETIONS]):
            shown = {"id": row["id"], "prompt": extra(row)["messages"][-1]["content"], "completion": texts[index]}
            shown.update({name: values[index].item() for name, values in metrics.items()})
            lines.append(json.dumps(shown, ensure_ascii=False))
        folder = self._run.path / run_folder.COMPLETIONS
        folder.mkdir(exist_ok=True)
        atomic_files.write_text(folder / f"step-{step}.jsonl", "\n".join(lines) + "\n")


def metric_counts(batch: Batch) -> dict[str, float]:
    """Each of the batch's `metrics` is logged as a mean over the completions."""
    return dict.fromkeys(batch["metrics"], len(batch["lengths"]))


def metric_sums(batch: Batch) -> Sums:
    return {name: values.sum() for name, values in batch["metrics"].items()}


def _pack_completions(prompts: list[Row], completions: list[list[int]]) -> Batch:
    rows = []
    is_completion = []
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = np.array(prompt["tokens"] + completion)
        rows.append(tokens)
        is_completion.append(np.arange(len(tokens)) >= len(prompt["tokens"]))
    return pack(rows, is_completion)
