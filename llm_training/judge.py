"""Gives completions their rewards: by functions, by a reward model, or by a weighted sum of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from data_prep.llm.collator import Row
from llm_training.loading import load_frozen, open_named
from llm_training.online_options import OnlineOptions
from llm_training.reward_functions import RewardFunction
from modeling.devices import on_device
from modeling.llm.forward import is_reward_model, pack_for_rewards
from modeling.llm.source import ModelSource
from modeling.llm.template import ChatTemplate, UnfitConversation
from training.run import Run
from trainyard.errors import UserError


class Judge:
    def __init__(self, run: Run[Any]) -> None:
        options: OnlineOptions = run.options
        self._options, self._device = options, run.world.device
        self._functions = [RewardFunction.find(spelled) for spelled in options.reward_funcs]
        self.reward_model = RewardModel(run) if options.reward_model else None
        self._names = [function.name for function in self._functions] + (["model"] if self.reward_model else [])
        if len(set(self._names)) < len(self._names):
            raise UserError("--reward_funcs: two rewards have the same name")

    def check_columns(self, columns: Sequence[str]) -> None:
        for function in self._functions:
            function.check_columns(columns)

    def __call__(self, prompts: list[Row], tokens: list[list[int]], texts: list[str]) -> dict[str, torch.Tensor]:
        """The "reward" of each completion, and each "reward_NAME" in it. `prompts` are the rows' extras."""
        names = dict.fromkeys(name for prompt in prompts for name in prompt["columns"])
        arguments = {name: [prompt["columns"].get(name) for prompt in prompts] for name in names} | {
            "completions": texts,
            "completion_ids": tokens,
            "prompts": [prompt["messages"][-1]["content"] for prompt in prompts],
            "messages": [prompt["messages"] for prompt in prompts],
            "max_completion_length": self._options.max_completion_length,
        }
        parts = [torch.tensor(function(arguments), device=self._device) for function in self._functions]
        if self.reward_model:
            parts.append(self.reward_model(prompts, texts))
        weights = self._options.reward_weights or [1.0] * len(parts)
        total = torch.stack([weight * part for weight, part in zip(weights, parts, strict=True)]).sum(0)
        return {"reward": total, **{f"reward_{name}": part for name, part in zip(self._names, parts, strict=True)}}


class RewardModel:
    """Reads conversations in its own template and tokens."""

    def __init__(self, run: Run[Any]) -> None:
        source: ModelSource = open_named(run, "reward_model", may_give_rewards=True)
        has_one_output = source.holds_reward_head and (source.adapter or source.config.num_labels == 1)
        self._run, self._source = run, source.as_reward_model()
        if not (has_one_output and is_reward_model(self._source.skeleton(torch.float32))):
            raise UserError("--reward_model must be a decoder with a head of one output, such as --method rm makes")
        self._template = ChatTemplate(source.tokenizer)

    def build(self, sharded: bool) -> Any:
        self._model, self._forward = load_frozen(self._run, self._source, sharded)
        return self._model

    def __call__(self, prompts: list[Row], texts: list[str]) -> torch.Tensor:
        source, rows = self._source, []
        context = source.setting("max_position_embeddings") or 2**31
        for prompt, text in zip(prompts, texts, strict=True):
            conversation = [*prompt["messages"], {"role": "assistant", "content": text}]
            try:
                rendered = self._template.whole(conversation, prompt["tools"])
            except UnfitConversation as error:
                raise UserError(f"--reward_model: {error}") from None
            rows.append(np.array(source.tokenizer.encode(rendered, add_special_tokens=False)[-context:]))
        batch = pack_for_rewards(rows, source.setting("pad_token_id"))
        return self._forward.rewards(self._model, on_device(batch, self._run.world.device))
