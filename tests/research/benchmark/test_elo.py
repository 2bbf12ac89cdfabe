import numpy as np
import pandas as pd
import pytest

from tabgrow.research.benchmark.elo import ANCHOR_METHOD, compute_leaderboard, compute_ratings


def test_compute_ratings_gives_400_points_for_odds_of_ten_to_one():
    errors = pd.DataFrame({ANCHOR_METHOD: [0.5] * 11, "better": [0.4] * 10 + [0.6]})
    expected = {ANCHOR_METHOD: 1000, "better": 1400}
    assert compute_ratings(errors).to_dict() == pytest.approx(expected, abs=1)


def test_compute_ratings_counts_tie_as_half_win_and_skips_missing_errors():
    errors = pd.DataFrame({ANCHOR_METHOD: [0.5] * 4, "other": [0.5, 0.4, np.nan, np.nan]})
    assert compute_ratings(errors)["other"] == pytest.approx(1000 + 400 * np.log10(3), abs=1)


def test_compute_leaderboard_rates_measured_models_independently(rng):
    published = pd.DataFrame(rng.random((9, 3)), columns=[ANCHOR_METHOD, "a", "b"])
    measured = pd.DataFrame(rng.random((7, 2)), columns=["first", "second"])
    leaderboard = compute_leaderboard(measured, published)
    assert leaderboard.is_monotonic_decreasing
    assert leaderboard["second"] == compute_leaderboard(measured[["second"]], published)["second"]
