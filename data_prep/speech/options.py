"""The options that all four speech training scripts take."""

from dataclasses import dataclass
from functools import partial

from modeling.model_source import check_new_shape
from training.command_line import fields_of, option
from training.options import NEW_MODEL_GROUP, TrainingOptions

data_option = partial(option, group="model and data")
filter_option = partial(option, group="filters", at_least=0)


@dataclass
class SpeechOptions(TrainingOptions):
    columns: list[str] = data_option(
        [], "What a table's columns hold, such as words=text or 2=text; NAME=_ ignores one", sets_course=False
    )
    audio_dir: str | None = data_option(
        None, "Where a table's recordings are, if elsewhere", is_path=True, sets_course=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        shape_options = self.options_in(NEW_MODEL_GROUP)
        if shape_options:
            check_new_shape(
                self.model, {name: getattr(self, name) for name in fields_of(self) if name in shape_options}
            )
