"""Gives completions their rewards: by functions, by a reward model, or by a weighted sum of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from data_prep.llm.chat.template import ChatTemplate, UnfitConversation
from data_prep.llm.collator import Row
from llm_training.generation.options import OnlineOptions
from llm_training.generation.reward_functions import RewardFunction, fingerprint_functions, reward_arguments
from llm_training.loading import load_frozen, open_named
from llm_training.run_models import models_of
from modeling.devices import on_device
from modeling.llm.forward import is_reward_model, pack_for_rewards
from modeling.llm.source import ModelSource
from training.run import Run
from trainyard.errors import UserError


class RewardScorer:
    def __init__(self, run: Run[Any]) -> None:
        self._options: OnlineOptions = run.options
        self._device = run.world.device
        self._functions = [RewardFunction.find(spelled) for spelled in self._options.reward_funcs]
        if fingerprint := fingerprint_functions(self._options.reward_funcs):
            models_of(run).code_fingerprints["reward_funcs"] = fingerprint
        self.reward_model = RewardModel(run) if self._options.reward_model else None
        self._names = [function.name for function in self._functions]
        if self.reward_model:
            self._names.append("model")
        if len(set(self._names)) < len(self._names):
            raise UserError("--reward_funcs: two rewards have the same name")

    def check_columns(self, columns: Sequence[str]) -> None:
        for function in self._functions:
            function.check_columns(columns)

    def __call__(self, prompts: list[Row], tokens: list[list[int]], texts: list[str]) -> dict[str, torch.Tensor]:
        """Gives the total "reward" and each "reward_NAME" in it, as [completions]. `prompts` are the rows' extras."""
        arguments = reward_arguments(
            conversations=[prompt["messages"] for prompt in prompts],
            columns=[prompt["columns"] for prompt in prompts],
            texts=texts,
            tokens=tokens,
            max_completion_length=self._options.max_completion_length,
        )
        rewards = [torch.tensor(function(arguments), device=self._device) for function in self._functions]
        if self.reward_model:
            rewards.append(self.reward_model(prompts, texts))

        weights = self._options.reward_weights or [1.0] * len(rewards)
        weighted = [weight * reward for weight, reward in zip(weights, rewards, strict=True)]
        by_name = {f"reward_{name}": reward for name, reward in zip(self._names, rewards, strict=True)}
        return {"reward": torch.stack(weighted).sum(0), **by_name}


class RewardModel:
    """Reads conversations in its own template and tokens."""

    def __init__(self, run: Run[Any]) -> None:
        source: ModelSource = open_named(run, "reward_model", may_give_rewards=True)
        self._run = run
        self._source = source.as_reward_model()
        has_one_output = source.holds_reward_head and (source.adapter or source.config.num_labels == 1)
        if not (has_one_output and is_reward_model(self._source.skeleton(torch.float32))):
            raise UserError("--reward_model must be a decoder with a head of one output, such as --method rm makes")
        self._template = ChatTemplate(source.tokenizer)

    def build(self, sharded: bool) -> Any:
        self._model, self._forward = load_frozen(self._run, self._source, sharded)
        return self._model

    def __call__(self, prompts: list[Row], texts: list[str]) -> torch.Tensor:
        rows = [self._encode(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
        batch = pack_for_rewards(rows, self._source.setting("pad_token_id"))
        return self._forward.rewards(self._model, on_device(batch, self._run.world.device))

    def _encode(self, prompt: Row, text: str) -> np.ndarray:
        """A conversation that is longer than the model's context loses its beginning."""
        conversation = [*prompt["messages"], {"role": "assistant", "content": text}]
        try:
            rendered = self._template.whole(conversation, prompt["tools"])
        except UnfitConversation as error:
            raise UserError(f"--reward_model: {error}") from None
        tokens = self._source.tokenizer.encode(rendered, add_special_tokens=False)
        context = self._source.setting("max_position_embeddings") or len(tokens)
        return np.array(tokens[-context:])
