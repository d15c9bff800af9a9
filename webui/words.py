"""The page's words in a language. English is what the code and the option classes say; the rest is in `zh.yaml`."""

from pathlib import Path

import yaml


class Words:
    def __init__(self, language: str) -> None:
        self.is_chinese = language == "zh"
        stored = yaml.safe_load(Path(__file__).with_name("zh.yaml").read_bytes()) if self.is_chinese else {}
        self.phrases: dict[str, str] = stored.get("page", {})
        self.options: dict[str, str] = stored.get("options", {})

    def __call__(self, english: str) -> str:
        return self.phrases.get(english, english)

    def help(self, script: str, option: str, english: str) -> str:
        """`script.option` is for an option that means something else in that script."""
        return self.options.get(f"{script}.{option}") or self.options.get(option, english)
