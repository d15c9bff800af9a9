"""What the scripts import that train on a model's own completions."""

from llm_training.generation.completion_log import CompletionLog
from llm_training.generation.completions import metric_counts, metric_sums
from llm_training.generation.options import OnlineOptions
from llm_training.generation.rollouts import collate_prompts, load_prompts, plan_policy, reference_log_probs
from llm_training.generation.sampler import Sampler
from llm_training.generation.scoring import RewardScorer
from llm_training.generation.value_head import add_value_head, log_probs_and_values

__all__ = [
    "CompletionLog",
    "OnlineOptions",
    "RewardScorer",
    "Sampler",
    "add_value_head",
    "collate_prompts",
    "load_prompts",
    "log_probs_and_values",
    "metric_counts",
    "metric_sums",
    "plan_policy",
    "reference_log_probs",
]
