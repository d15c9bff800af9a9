from llm_training.online_options import DEMO, OnlineOptions
