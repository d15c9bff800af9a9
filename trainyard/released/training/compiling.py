from training.options import CompilingOptions
