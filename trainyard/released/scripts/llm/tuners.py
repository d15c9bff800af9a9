from llm_training.tuners import apply_tuner, check_device_and_stage, quantization, update_rule
