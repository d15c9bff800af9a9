from llm_training.data import DEFAULT_MAX_LENGTH, TextData, load_data, logger, max_length
