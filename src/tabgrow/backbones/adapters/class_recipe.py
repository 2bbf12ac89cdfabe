"""The configuration for tables with more classes than the backbone supports."""

import sys
from dataclasses import dataclass
from typing import Literal

from tabgrow.utils.literals import check_literal_fields

ClassMethod = Literal["codes", "head", "choose", "none"]


@dataclass(frozen=True)
class ClassRecipe:
    """How to predict more classes than the backbone supports. The defaults are those of "beta".

    Parameters
    ----------
    method : {"codes", "head", "choose", "none"}, default="choose"
        For a model of encoders only: one task of an error-correcting output code per encoder, a
        trained output head, or whichever has the lower validation loss. With "none", and in all
        other models, each context predicts every task of the code.
    length : int, default=32
        The number of tasks in the code.
    symbols : int, default=2
        The number of class groups in a task.
    above : int or None, default=None
        Treat the backbone as supporting at most this many classes.
    """

    method: ClassMethod = "choose"
    length: int = 32
    symbols: int = 2
    above: int | None = None

    def __post_init__(self) -> None:
        check_literal_fields(self)
        if self.length < 1 or self.symbols < 2 or (self.above is not None and self.above < 2):
            raise ValueError(f"length must be 1 or more, and symbols and above 2 or more: {self}.")

    def get_max_classes(self, backbone_limit: int | None) -> int:
        """Return the number of classes that one context may have."""
        return min(self.above or sys.maxsize, backbone_limit or sys.maxsize)
