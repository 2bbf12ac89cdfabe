"""Option types and option groups that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from tabgrow.io.tables.options import FileOptions

_LIST_PARAMETER = Parameter(consume_multiple=True, negative=(), show_default=False)

FlagOption = Annotated[bool, Parameter(negative=())]
StringListOption = Annotated[Sequence[str], _LIST_PARAMETER]
QuantilesOption = Annotated[Sequence[float], _LIST_PARAMETER]
OutputOption = Annotated[Path, Parameter(name=["--output", "-o"])]
JobCountOption = Annotated[int | None, Parameter(help="The number of cores; all by default.")]
DeviceOption = Annotated[str, Parameter(help="cpu, cuda or cuda:N.")]
KeepOption = Annotated[
    StringListOption, Parameter(help="Columns to copy to the output, such as IDs.")
]
EqualRowsOption = Annotated[
    Literal["auto", "same", "new"],
    Parameter(help="Whether a row that equals a training row is the same row or a new one."),
]
ThresholdOption = Annotated[
    str | None,
    Parameter(
        help="The minimum probability for predicting a class: CLASS=0.2, or 0.2 for the minority "
        "class of two."
    ),
]
ReportOption = Annotated[
    Path | None, Parameter(help="Also write a self-contained HTML report to this file.")
]
SchedulerOption = Annotated[
    str | None, Parameter(help="Run on the Dask cluster with this scheduler address.")
]
BackboneOption = Annotated[
    str,
    Parameter(help="builtin, tabpfn-v1, tabpfn-v2 or tabicl-v2; NAME:FILE for a local checkpoint."),
]


@dataclass(frozen=True, kw_only=True)
class RoleOptions:
    """
    Parameters
    ----------
    ignore
        Columns to exclude from the model.
    role
        NAME=ROLE, where ROLE is number, category, date, text, group, time, id or ignored.
    group
        The column that identifies the entity of each row, such as a customer or a patient.
    time
        The column of dates or numbers that orders the rows in time.
    id
        The column that identifies each row, together with the time column if there is one.
    """

    ignore: StringListOption = ()
    role: StringListOption = ()
    group: str | None = None
    time: str | None = None
    id: str | None = None

    def to_roles(self) -> dict[str, Any]:
        """Return the role of each named column, as the `roles` parameter of an estimator."""
        check_pairs("--role", self.role, "NAME=ROLE")
        roles = dict(pair.rsplit("=", 1) for pair in self.role)
        roles |= dict.fromkeys(self.ignore, "ignored")
        for name, role in [(self.group, "group"), (self.time, "time"), (self.id, "id")]:
            if name:
                roles[name] = role
        return roles


@dataclass(frozen=True, kw_only=True)
class EstimatorOptions:
    """
    Parameters
    ----------
    task
        By default, regression if the target has over 20 distinct numbers.
    mode
        instant takes no gradient steps; beta trains encoders through the backbone.
    time_limit
        A time limit for fitting, in seconds. Optional steps are skipped to meet it.
    random_state
        The seed. The same table and seed give the same model.
    class_weight
        balanced, or CLASS=WEIGHT for one or more classes.
    """

    task: Literal["classification", "regression"] | None = None
    mode: Literal["auto", "best", "instant", "beta"] = "auto"
    backbone: BackboneOption = "builtin"
    time_limit: float | None = None
    device: DeviceOption = "cpu"
    n_jobs: JobCountOption = None
    random_state: int = 0
    class_weight: StringListOption = ()


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """
    Parameters
    ----------
    backbone
        NAME:FILE, if the checkpoint of the model's backbone has moved.
    """

    backbone: str | None = None
    device: DeviceOption = "cpu"
    n_jobs: JobCountOption = None


# With name="*", each field is an option of the command, without a prefix.
RoleGroup = Annotated[RoleOptions, Parameter(name="*", group="Column roles")]
EstimatorGroup = Annotated[EstimatorOptions, Parameter(name="*", group="Model")]
LoadGroup = Annotated[LoadOptions, Parameter(name="*", group="Running the model")]
FileGroup = Annotated[FileOptions, Parameter(name="*", group="Reading files")]
DEFAULT_ROLE_OPTIONS = RoleOptions()
DEFAULT_ESTIMATOR_OPTIONS = EstimatorOptions()
DEFAULT_LOAD_OPTIONS = LoadOptions()
DEFAULT_FILE_OPTIONS = FileOptions()


def check_pairs(option: str, values: Sequence[str], syntax: str) -> None:
    """Raise an error unless each of `values` contains "="."""
    for value in values:
        if "=" not in value:
            raise ValueError(f"{option} takes {syntax}, but got {value!r}.")
