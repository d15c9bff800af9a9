"""CosyVoice2 as upstream computes it, under transformers' Trainer: padded rows, and text logits that go unused."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from trainer_side import PrintSteps, arguments, read_flags
from transformers import Qwen2Config, Qwen2ForCausalLM, Trainer, TrainingArguments


class SpeechModel(nn.Module):
    llm: Any

    def __init__(self, folder: Path) -> None:
        super().__init__()
        settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        config, self.end = Qwen2Config(**settings["backbone"]), settings["speech_token_size"]
        with torch.device("meta"):
            self.llm = nn.ModuleDict({"model": Qwen2ForCausalLM(config)})
            self.llm_embedding = nn.Embedding(2, config.hidden_size)
            self.speech_embedding = nn.Embedding(self.end + 3, config.hidden_size)
            self.llm_decoder = nn.Linear(config.hidden_size, self.end + 3)
        self.load_state_dict(weights, strict=False, assign=True)
        language_model: Any = self.llm["model"]
        decoder = language_model.model
        language_model.lm_head.weight, decoder.rotary_emb = (
            decoder.embed_tokens.weight,
            type(decoder.rotary_emb)(config),
        )

    def forward(self, texts: list[torch.Tensor], speeches: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        (start, task), inputs, targets = self.llm_embedding.weight[:, None], [], []
        embedded_texts = self.llm.model.model.embed_tokens(pad_sequence(texts, batch_first=True))
        embedded_speeches = self.speech_embedding(pad_sequence(speeches, batch_first=True))
        for row, (text, speech) in enumerate(zip(texts, speeches, strict=True)):
            inputs.append(
                torch.cat([start, embedded_texts[row, : len(text)], task, embedded_speeches[row, : len(speech)]])
            )
            targets.append(torch.cat([speech.new_full((len(text) + 1,), -1), speech, speech.new_tensor([self.end])]))
        mask = pad_sequence([torch.ones_like(row) for row in targets], batch_first=True)
        output = self.llm.model(
            inputs_embeds=pad_sequence(inputs, batch_first=True),
            attention_mask=mask,
            output_hidden_states=True,
            use_cache=False,
        )
        logits = self.llm_decoder(output.hidden_states[-1]).flatten(0, 1)
        labels = pad_sequence(targets, batch_first=True, padding_value=-1).flatten()
        return {
            "loss": nn.functional.cross_entropy(logits.float(), labels, ignore_index=-1),
            "hits": (logits.argmax(1) == labels).sum(),
        }


def collate(rows: list[Any]) -> dict[str, list[torch.Tensor]]:
    return {
        name: [torch.tensor(row[key]) for row in rows]
        for name, key in (("texts", "text_tokens"), ("speeches", "speech_tokens"))
    }


flags, rows = read_flags()
settings = TrainingArguments(**arguments(flags), remove_unused_columns=False)
Trainer(SpeechModel(Path(flags.model)), settings, collate, rows, callbacks=[PrintSteps()]).train()
