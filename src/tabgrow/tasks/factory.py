"""Select the task for a target."""

from typing import Any

from tabgrow.data.targets import RegressionTarget, Target
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.tasks.protocol import Task
from tabgrow.tasks.regression import RegressionTask


def make_task(target: Target) -> Task[Any]:
    return RegressionTask(target) if isinstance(target, RegressionTarget) else ClassificationTask()
