"""Candidates whose members are independent jobs, which share one thread pool.

Boosters, forests and networks each use further threads poorly, so they run beside each other.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tabgrow.ensemble.candidates.state import Candidate, FitState
from tabgrow.ensemble.member import Member
from tabgrow.utils.threads import parallel_map

PROGRESS_LABEL = "Training trees and networks"

type MemberJob[M] = Callable[[], M | None]  # None: there was no time or no holdout for it


class ConcurrentCandidate[M: Member = Any](Candidate[M]):
    @abstractmethod
    def make_jobs(self, state: FitState) -> list[MemberJob[M]]:
        """Return a job for each member. If the first gives None, the candidate is withdrawn."""

    def fit_members(self, state: FitState) -> list[M]:
        return fit_concurrently(state, [self])[0]


def fit_concurrently(state: FitState, candidates: Sequence[ConcurrentCandidate]) -> list[list[Any]]:
    """Return the members of each candidate."""
    job_lists = [candidate.make_jobs(state) for candidate in candidates]
    jobs = [job for each in job_lists for job in each]

    def report_member(member: Any, count: int) -> Any:
        state.options.report_progress(PROGRESS_LABEL, count, len(jobs))
        return member

    if jobs:
        report_member(None, 0)
    results = iter(parallel_map(lambda job: job(), jobs, report_member))
    fitted = [[next(results) for _ in each] for each in job_lists]
    return [[] if each[0] is None else [m for m in each if m is not None] for each in fitted]
