from llm_training.reward_functions import ALWAYS_GIVEN, BUILT_IN, RewardFunction, with_absolute_file
