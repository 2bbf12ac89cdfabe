"""The settings that every step of a fit shares."""

from typing import NamedTuple

from tabgrow.ensemble.recipe import Recipe
from tabgrow.utils.deadline import Deadline
from tabgrow.utils.progress import ProgressCallback, ignore_progress

# The fractions of a time limit after which these steps do not start.
TRAINING_DEADLINE = 0.4  # optional candidates
BUILDING_DEADLINE = 0.85  # contexts and corrections


class FitOptions(NamedTuple):
    recipe: Recipe
    seed: int = 0
    report_progress: ProgressCallback = ignore_progress
    deadline: Deadline = Deadline(None)
    time_feature: int | None = None  # if given, the validation rows are the latest ones

    def make_auxiliary_options(self, recipe: Recipe) -> FitOptions:
        """Return the options for a model that is part of another, and reports no progress."""
        return FitOptions(recipe, self.seed, deadline=self.deadline)
