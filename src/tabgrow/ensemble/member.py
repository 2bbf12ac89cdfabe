"""The protocol of ensemble members, and the scheduler that runs their prediction jobs."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tabgrow.ensemble.runtime import MemberRuntime, QueryBatch
from tabgrow.utils.codec import Codec
from tabgrow.utils.threads import parallel_map

MIN_PARALLEL_QUERIES = 32  # for fewer, starting threads takes longer than predicting
MAX_FUNCTION_JOB_QUERIES = 4096


class PredictionJob(Protocol):
    """The part of a member's work that predicts some rows of a batch."""

    @property
    def query_indices(self) -> Tensor: ...

    @property
    def is_multithreaded(self) -> bool:
        """Whether it uses all threads itself, so that it must not run beside other jobs."""

    @property
    def is_ready(self) -> bool:
        """Whether it can predict without first building anything."""

    def compute_outputs(self) -> Tensor:
        """Return float64 log probabilities or quantiles, of shape (query, output)."""


class Member(Protocol):
    """An immutable model of the ensemble's training rows."""

    type_tag: ClassVar[str]  # identifies the type in a model file
    codec: ClassVar[Codec]

    @property
    def is_built(self) -> bool:
        """Whether every job of this member is ready."""

    def make_jobs(self, batch: QueryBatch) -> Sequence[PredictionJob]:
        """Return jobs that together predict each row of `batch` once."""

    def reindex_rows(self, new_indices: Tensor) -> Self:
        """Return the member for a table in which training row `i` has index `new_indices[i]`."""

    def add_rows(self, runtime: MemberRuntime, row_indices: Tensor) -> Self | None:
        """Return the member with these rows of `runtime.rows`, or None if that needs a refit."""

    def validate_state(self, row_count: int) -> None:
        """Raise an error if the member is inconsistent with a table of `row_count` rows."""


class FunctionJob(NamedTuple):
    """Some queries, for a member that needs no context. It implements `PredictionJob`."""

    predict: Callable[[Tensor], Tensor]
    query_indices: Tensor
    x: Tensor  # all queries
    is_multithreaded: bool = False
    is_ready: bool = True

    def compute_outputs(self) -> Tensor:
        return self.predict(self.x[self.query_indices])


def make_function_jobs(predict: Callable[[Tensor], Tensor], x: Tensor) -> list[FunctionJob]:
    indices = torch.arange(len(x), device=x.device)
    return [FunctionJob(predict, block, x) for block in indices.split(MAX_FUNCTION_JOB_QUERIES)]


def predict_members(members: Sequence[Member], batch: QueryBatch) -> Tensor:
    """Return log probabilities or quantiles, of shape (member, query, output).

    The jobs of all members share one thread pool, which balances better than a thread per member.
    """
    runtime, x = batch.runtime, batch.x
    jobs = [(index, job) for index, member in enumerate(members) for job in member.make_jobs(batch)]
    serial = [(index, job) for index, job in jobs if job.is_multithreaded]
    parallel = [(index, job) for index, job in jobs if not job.is_multithreaded]
    is_brief = len(x) < MIN_PARALLEL_QUERIES and all(job.is_ready for _, job in jobs)
    max_workers = 1 if is_brief else runtime.raw_backbone.limits.at_once

    results = [_run_job(job) for _, job in serial]
    results += parallel_map(_run_job, [job for _, job in parallel], max_workers=max_workers)
    outputs = results[0].new_empty(len(members), len(x), results[0].shape[1])
    for (member_index, job), result in zip(serial + parallel, results, strict=True):
        outputs[member_index, job.query_indices] = result
    return runtime.task.clamp_outputs(outputs)


@torch.no_grad()  # the mode is per thread
def _run_job(job: PredictionJob) -> Tensor:
    return job.compute_outputs()
