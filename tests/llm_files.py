"""Prepares language-model data as the scripts do, and shows the result."""

from data_prep.llm.chat.template import ChatTemplate
from data_prep.llm.collator import sides
from data_prep.llm.columns import parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.prepare import DataSettings, prepare
from data_prep.llm.summary import marked_text
from data_prep.prepared import open_split, read_report
from tests.tiny_llms import make_tokenizer

TOKENIZER = make_tokenizer()


class Prepared:
    def __init__(self, *sources, tokenizer=TOKENIZER, template=None, system=None, columns=(), eval_ratio=0, **options):
        coding = Encoding(**{name: options.pop(name) for name in vars(Encoding()) if name in options})
        data = DataSettings(
            [*map(str, sources)],
            eval_ratio=eval_ratio,
            renames=parse_renames(columns, coding.purpose),
            encoding=coding,
            **options,
        )
        self.folder = prepare(data, tokenizer, ChatTemplate(tokenizer, template, system), None, 2)
        self.report = read_report(self.folder)
        self.train, self.eval = (
            [*split.rows] if (split := open_split(self.folder, name)) else [] for name in ("train", "eval")
        )
        self.marked = [marked_text(side, tokenizer) for row in self.train for side in sides(row)]
