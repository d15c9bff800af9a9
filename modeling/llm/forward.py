"""Runs any transformers causal LM over rows laid end to end, with logits for target positions only."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from modeling.chunked_head import LogitShape, Softmax
from modeling.chunked_log_probs import linear_log_probs
from modeling.chunked_loss import linear_cross_entropy
from modeling.packed_attention import Packing, share_prefixes

_WORTH_SHARING = 0.06  # the least saving that pays for the copies in attention, which cost 5% of a step on an H100


def pack(rows: Sequence[np.ndarray], trained: Sequence[np.ndarray]) -> dict[str, Any]:
    """Joins token rows, each with a mask of the tokens to predict. Nothing predicts a row's first token."""
    batch = _join(rows, [np.append(mask[1:], False) for mask in trained])
    return {**batch, "targets": batch["tokens"][batch["scored"] + 1]}


def pack_for_rewards(rows: Sequence[np.ndarray], padding_token: int | None) -> dict[str, Any]:
    """A reward is read where transformers reads it: at the last token that is not the padding token."""
    ends = [np.flatnonzero(row != padding_token).max(initial=0) for row in rows]
    return _join(rows, [np.arange(len(row)) == end for row, end in zip(rows, ends, strict=True)])


def _join(rows: Sequence[np.ndarray], is_scored: Sequence[np.ndarray]) -> dict[str, Any]:
    tokens, shared = torch.from_numpy(np.concatenate(rows)).long(), share_prefixes(rows)
    return {
        "tokens": tokens,
        "positions": torch.cat([torch.arange(len(row)) for row in rows]),
        "lengths": [len(row) for row in rows],
        "shared": list(shared) if len(shared[0]) <= (1 - _WORTH_SHARING) * len(tokens) else None,
        "scored": torch.from_numpy(np.flatnonzero(np.concatenate(is_scored))),
        "targets_per_row": [int(mask.sum()) for mask in is_scored],
    }


def by_row(values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """[rows, most targets] from a value for each target, with zeros after a row's last."""
    return pad_sequence(list(values.split(batch["targets_per_row"])), batch_first=True)


@dataclass
class Forward:
    """How to run one model. `probe.py` finds the fastest settings that give the model's own result."""

    attention: Literal["packed", "flash", "padded"] = "padded"
    """Our attention per row; transformers' flash attention over packed rows; or any other, over padded ones."""
    logit_shape: LogitShape | None = None
    """None leaves the logits to the model, which makes them for every position."""
    most_padding: float = 0.15
    """Padded rows run in groups of like length, with at most this share of a row padded. 1 makes one group."""
    neftune_alpha: float = 0.0
    with_router_loss: bool = False
    compiled: bool = False
    """Whether to compile the softmax."""
    shares_prefixes: bool | None = None
    """Whether rows that open alike are computed once. None decides for each batch, which compiled blocks cannot."""

    def loss(self, model: Any, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Sums of the cross-entropy and the hits over the targets, and of the experts' balance loss over all tokens."""
        states, router_loss = self.states(model, batch)
        targets = batch["targets"]
        if self.logit_shape and (head := plain_head(model)):
            softmax = Softmax(self.logit_shape, compiled=self.compiled)
            loss, hits = linear_cross_entropy(states, head.weight, head.bias, targets, softmax)
        else:
            loss = nn.functional.cross_entropy(states.float(), targets, reduction="sum")
            hits = (states.argmax(-1) == targets).sum()
        return loss, hits, router_loss

    def log_probs(
        self, model: Any, states: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0
    ) -> torch.Tensor:
        if self.logit_shape and (head := plain_head(model)):
            softmax = Softmax(self.logit_shape.at_temperature(temperature), compiled=self.compiled)
            return linear_log_probs(states, head.weight, head.bias, targets, softmax)
        return -nn.functional.cross_entropy(states.float() / temperature, targets, reduction="none")

    def rewards(self, model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
        """Of a reward model, for a batch from `pack_for_rewards`."""
        return scalar_outputs(model.score, self.states(model, batch)[0])

    def states(self, model: Any, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """At the scored positions: the head's input, or the logits where the head is not ours to apply."""
        return self._run_padded(model, batch) if self.attention == "padded" else self._run_packed(model, batch)

    def _run_packed(self, model: Any, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, positions, scored, lengths = (batch[name] for name in ("tokens", "positions", "scored", "lengths"))
        packing = Packing.of(lengths, tokens.device)
        inputs: dict[str, Any] = {"packing": packing}
        if self.attention == "flash":
            inputs = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), packing.boundaries)
            inputs.update(max_length_q=packing.longest, max_length_k=packing.longest)
        elif shared := self._shared_prefixes(batch):
            packing.shared = distinct, stand_ins = shared
            tokens, positions, scored = tokens[distinct], positions[distinct], stand_ins[scored]
        inputs.update(input_ids=tokens[None], position_ids=positions[None])
        output, router_loss = self._call(model, inputs, lengths, lengths)
        return output[0].index_select(0, scored), router_loss

    def _shared_prefixes(self, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.shares_prefixes is False or self.neftune_alpha or self.with_router_loss:  # both count each row's tokens
            return None
        if batch["shared"]:
            return tuple(batch["shared"])
        if self.shares_prefixes:  # every token stands for itself, which takes the same graph
            count, device = len(batch["tokens"]), batch["tokens"].device
            return torch.arange(count, device=device), torch.arange(count, device=device)
        return None

    def _run_padded(self, model: Any, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, lengths = batch["tokens"], batch["lengths"]
        rows, scored = tokens.split(lengths), batch["positions"][batch["scored"]].split(batch["targets_per_row"])
        states, router_losses = {}, []
        for group in _like_lengths(lengths, self.most_padding):
            padded = pad_sequence([rows[row] for row in group], batch_first=True)
            # By position, never by token: the padding token is often the end token too.
            mask = pad_sequence([torch.ones_like(rows[row]) for row in group], batch_first=True)
            real, spans = [lengths[row] for row in group], [padded.shape[1]] * len(group)
            output, router_loss = self._call(model, {"input_ids": padded, "attention_mask": mask}, real, spans)
            states.update({row: own.index_select(0, scored[row]) for row, own in zip(group, output, strict=True)})
            router_losses.append(router_loss)
        return torch.cat([states[row] for row in range(len(rows))]), torch.stack(router_losses).sum()

    def _call(
        self, model: Any, inputs: dict[str, Any], lengths: list[int], spans: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the whole model, so that all it does before its head is kept, but gives the head nothing to do."""
        taken = []

        def take_states(_head: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
            taken.append(args[0])
            return args[0].detach()[:, :0]

        def add_noise(_embedding: nn.Module, _args: Any, embedded: torch.Tensor) -> torch.Tensor:
            sizes = [self.neftune_alpha / (length * embedded.shape[-1]) ** 0.5 for length in lengths]
            size = torch.tensor(np.repeat(sizes, spans)).to(embedded).view(*embedded.shape[:2], 1)
            return embedded + torch.empty_like(embedded).uniform_(-1, 1) * size

        with ExitStack() as hooks:
            if self.logit_shape and plain_head(model):
                hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(take_states, prepend=True))
            if self.neftune_alpha and model.training:
                hooks.enter_context(model.get_input_embeddings().register_forward_hook(add_noise))
            if is_reward_model(model):
                hidden = without_peft(model).base_model(**inputs, use_cache=False).last_hidden_state
                return hidden, hidden.new_zeros(())
            output = model(
                **inputs, use_cache=False, **({"output_router_logits": True} if self.with_router_loss else {})
            )
        states, router_loss = taken[0] if taken else output.logits, getattr(output, "aux_loss", None)
        return states, router_loss * sum(lengths) if torch.is_tensor(router_loss) else states.new_zeros(())


def scalar_outputs(head: Any, states: torch.Tensor) -> torch.Tensor:
    """Of a linear layer with one output. In fp32, since bf16 would make ties of close rewards."""
    with torch.autocast(states.device.type, enabled=False):
        return states.float() @ head.weight[0].float() + (0 if head.bias is None else head.bias.float())


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def is_reward_model(model: Any) -> bool:
    return hasattr(without_peft(model), "score")


def plain_head(model: Any) -> nn.Linear | None:
    """The output layer, unless it is more than a matrix and a bias, as it is under an adapter."""
    head = model.get_output_embeddings()
    if copies := getattr(head, "modules_to_save", None):
        head = head.original_module if head.disable_adapters else next(iter(copies.values()))
    return head if type(head) is nn.Linear else None


def _like_lengths(lengths: list[int], most_padding: float) -> list[list[int]]:
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not groups or lengths[row] < (1 - most_padding) * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(row)
    return groups
