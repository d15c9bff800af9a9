"""Compares a run's evaluations: which steps are the best, whether it still improves, and whether it beat its start."""

from collections.abc import Container
from dataclasses import dataclass

from training.checkpoints.resume import Progress
from training.options import TrainingOptions
from trainyard import run_folder


@dataclass(frozen=True)
class Ranking:
    """The evaluations so far, by `--metric_for_best_model`."""

    metric: str
    scores: dict[int, float | None]
    """By step. None stands for a value that was not finite."""

    @classmethod
    def of(cls, progress: Progress, options: TrainingOptions) -> "Ranking":
        metric = options.metric_for_best_model
        scores = {int(step): values[metric] for step, values in progress.evaluations.items() if metric in values}
        return cls(metric, scores)

    def _cost(self, step: int) -> float:
        score = self.scores[step]
        if score is None:
            return float("inf")
        return score if run_folder.is_lower_better(self.metric) else -score

    def best_of(self, steps: Container[int], count: int) -> list[int]:
        """The best comes first, and of equals the earliest. Step 0 is no candidate: the user has that model already."""
        candidates = [step for step, score in self.scores.items() if step > 0 and score is not None and step in steps]
        return sorted(sorted(candidates), key=self._cost)[:count]

    def is_out_of_patience(self, patience: int) -> bool:
        best_step = max(self.best_of(self.scores, 1), default=0)
        return 0 < patience <= sum(step > best_step for step in self.scores)

    def doubt_about(self, step: int) -> str:
        """A sentence, if the model of this step is worse than the one that the run began with."""
        if 0 not in self.scores or step not in self.scores or self._cost(0) >= self._cost(step):
            return ""
        beats_all = all(self._cost(0) <= self._cost(other) for other in self.scores)
        rival = "every evaluated step" if beats_all else "this one"
        return (
            f"The starting model was better than {rival}: {self.metric} was {_shown(self.scores[0])} before "
            f"training, and {_shown(self.scores[step])} at step {step}."
        )


def _shown(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.5g}"


def ends_early(progress: Progress, options: TrainingOptions, total_steps: int) -> bool:
    """It follows from what a checkpoint stores, so a run that is killed after that step ends there again."""
    is_out_of_patience = Ranking.of(progress, options).is_out_of_patience(options.early_stopping_patience)
    return is_out_of_patience and progress.step < total_steps
