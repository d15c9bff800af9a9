from llm_training.scoring import RewardModel, RewardScorer

Judge = RewardScorer
