"""A call changes no process-wide state, also while it runs or overlaps another thread's call."""

import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from torch import nn

from tabgrow import TabGrowClassifier
from tabgrow.utils import threads
from tabgrow.utils.diagnostics import emit_warning, handle_warnings
from tabgrow.utils.seeding import use_private_generator
from tabgrow.utils.threads import limit_threads, parallel_map
from tabgrow.utils.warning_filters import ignore_all_warnings

DEFAULT_THREAD_COUNT = 4
TIMEOUT_SECONDS = 120


def run_in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_overlapping(first_manager, second_manager, read_state):
    """Enter both context managers in two threads, and exit them in the order of entry.

    Return each thread's `read_state()` inside its block and after it.
    """
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))

    def run_first():
        with first_manager:
            first_entered.set()
            assert second_entered.wait(TIMEOUT_SECONDS)
            inside = read_state()
        first_exited.set()
        return inside, read_state()

    def run_second():
        assert first_entered.wait(TIMEOUT_SECONDS)
        with second_manager:
            second_entered.set()
            assert first_exited.wait(TIMEOUT_SECONDS)
            inside = read_state()
        return inside, read_state()

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_first), pool.submit(run_second)]
        return [future.result() for future in futures]


@pytest.fixture(params=["exported_symbols", "hidden_symbols"])
def default_thread_count(request, monkeypatch):
    if request.param == "hidden_symbols":  # as on Windows
        monkeypatch.setattr(threads, "_TORCH_LIBRARY", object())
    previous_count = torch.get_num_threads()
    torch.set_num_threads(DEFAULT_THREAD_COUNT)
    yield
    torch.set_num_threads(previous_count)


@pytest.mark.usefixtures("default_thread_count")
class TestThreadCount:
    def test_thread_started_during_call_gets_default_count(self):
        with limit_threads(1):
            assert torch.get_num_threads() == 1
            assert run_in_new_thread(torch.get_num_threads) == DEFAULT_THREAD_COUNT
        assert torch.get_num_threads() == DEFAULT_THREAD_COUNT

    def test_overlapping_calls_restore_each_count(self):
        counts = run_overlapping(limit_threads(1), limit_threads(2), torch.get_num_threads)
        assert counts == [(1, DEFAULT_THREAD_COUNT), (2, DEFAULT_THREAD_COUNT)]
        assert run_in_new_thread(torch.get_num_threads) == DEFAULT_THREAD_COUNT

    def test_workers_share_cores_without_changing_default_count(self, customers):
        def fit_and_get_counts(_):
            TabGrowClassifier(mode="instant").fit(customers[0][:40], customers[1][:40])
            return torch.get_num_threads()

        assert parallel_map(fit_and_get_counts, range(4)) == [1] * 4
        # Without the symbols, the default differs for an instant while each worker starts.
        workers_started = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

        def get_count_when_started(_):
            workers_started.wait()
            return torch.get_num_threads()

        counts = parallel_map(
            get_count_when_started,
            range(2),
            lambda count, _: (count, run_in_new_thread(torch.get_num_threads)),
        )
        assert counts == [(2, DEFAULT_THREAD_COUNT)] * 2

    @pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
    def test_limit_applies_to_mkl(self):
        with limit_threads(1):
            assert "mkl_get_max_threads() : 1\n" in torch.__config__.parallel_info()

    def test_workers_use_warning_handler_of_caller(self):
        collected = []
        with handle_warnings(collected.append):
            parallel_map(emit_warning, ["a", "b"])
        assert sorted(map(str, collected)) == ["a", "b"]


def draw_random_tensors():
    layers = nn.ModuleList([nn.Linear(3, 2), nn.Embedding(3, 2), nn.MultiheadAttention(4, 2)])
    truncated = nn.init.trunc_normal_(torch.empty(3))
    samples = [torch.randn(2), torch.randperm(9), torch.empty(2).uniform_(), truncated]
    return [
        tensor.tolist() for tensor in (*layers.parameters(), *samples, torch.randn_like(truncated))
    ]


def test_private_generator_matches_manual_seed_and_leaves_global_state():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        expected = draw_random_tensors()
    state = torch.get_rng_state()
    with use_private_generator(7):
        assert draw_random_tensors() == expected
        assert torch.equal(torch.get_rng_state(), state)


def test_private_generator_is_independent_of_other_threads():
    with use_private_generator(7):
        expected = draw_random_tensors()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        expected_draws = [torch.rand(1).item() for _ in range(2)]
        torch.default_generator.manual_seed(1)
        with use_private_generator(7):
            first_draw = run_in_new_thread(lambda: torch.rand(1).item())
            assert draw_random_tensors() == expected
        assert [first_draw, torch.rand(1).item()] == expected_draws


def is_warning_ignored():
    try:
        warnings.warn("from a library", RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # the test suite's filter is "error"
        return False
    return True


def test_ignore_all_warnings_applies_to_calling_thread_only():
    with ignore_all_warnings():
        assert is_warning_ignored()
        assert not run_in_new_thread(is_warning_ignored)
    assert not is_warning_ignored()


def test_overlapping_ignore_blocks_restore_filters():
    expected = list(warnings.filters)
    results = run_overlapping(ignore_all_warnings(), ignore_all_warnings(), is_warning_ignored)
    assert results == [(True, False)] * 2
    run_overlapping(ignore_all_warnings(), warnings.catch_warnings(), lambda: None)
    run_overlapping(warnings.catch_warnings(), ignore_all_warnings(), lambda: None)
    assert warnings.filters == expected


def get_global_state():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return torch.get_num_threads(), torch.get_rng_state().tolist(), str(numpy_state)


def test_fit_in_inference_mode_is_offline_and_has_no_side_effects(
    strategy_classifier, customers, monkeypatch
):
    X, y = customers
    original_X = X.copy()
    expected_state = get_global_state()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a socket"))
    with torch.inference_mode():
        proba = clone(strategy_classifier).fit(X, y).predict_proba(X[:50])
    assert get_global_state() == expected_state
    pd.testing.assert_frame_equal(X, original_X)
    assert_array_equal(proba, strategy_classifier.predict_proba(X[:50]))


def test_unseeded_fit_with_n_jobs_leaves_global_state(customers):
    X, y = customers
    expected_state = get_global_state()
    TabGrowClassifier(n_jobs=3, random_state=None).fit(X[:40], y[:40]).predict(X[:40])
    assert get_global_state() == expected_state


def test_fit_is_as_accurate_under_no_grad_and_float64_default(
    strategy_classifier, customers, unseen_customers
):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            accuracy = clone(strategy_classifier).fit(*customers).score(*unseen_customers)
    finally:
        torch.set_default_dtype(torch.float32)
    # float64 draws other initial weights, which dominate the two training steps of "beta".
    is_beta = getattr(strategy_classifier.mode, "routings", None) == 0
    assert accuracy > strategy_classifier.score(*unseen_customers) - (0.2 if is_beta else 0.05)
