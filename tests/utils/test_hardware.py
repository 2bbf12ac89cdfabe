"""Thread counts respect the process's limits, and a GPU is initialized once."""

import torch

from tabgrow.utils.devices import resolve_device
from tabgrow.utils.threads import limit_threads


def test_limit_threads_counts_only_available_cores(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    with limit_threads(2), limit_threads(-1):
        assert torch.get_num_threads() == 1


def test_resolve_device_loads_cuda_linear_algebra_once(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    monkeypatch.setattr(torch, "eye", lambda size, device: device)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", calls.append)
    assert resolve_device("cuda:99") == resolve_device("cuda:99") == torch.device("cuda:99")
    assert calls == [torch.device("cuda:99")]
