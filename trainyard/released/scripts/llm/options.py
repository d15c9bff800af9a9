from llm_training.options import ADAPTERS, NEW_MODEL, LanguageModelOptions, TrainType
