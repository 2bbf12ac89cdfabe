"""Elo ratings relative to a suite's published errors, by TabArena's method."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, log_expit

ANCHOR_METHOD = "RandomForest (default)"
ANCHOR_RATING = 1000.0
ELO_SCALE = 400.0  # the difference in ratings that corresponds to odds of 10 to 1
L2_PENALTY = 1e-4  # keeps the rating finite for a method that wins every comparison


def compute_ratings(errors: pd.DataFrame) -> pd.Series:
    """Return each method's Bradley-Terry rating, from errors of shape (table, method).

    Each table compares all pairs of methods that have an error on it, and a tie is half a win.
    If `ANCHOR_METHOD` is absent, the mean rating is `ANCHOR_RATING`.
    """
    values = errors.to_numpy(float)
    left, right = values[:, :, None], values[:, None, :]
    win_counts = (left < right).sum(0) + (left == right).sum(0) / 2

    def compute_loss_and_gradient(log_strengths: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = log_strengths[:, None] - log_strengths
        log_likelihood = (win_counts * log_expit(log_odds)).sum()
        loss = L2_PENALTY * log_strengths @ log_strengths - log_likelihood
        residuals = win_counts * expit(-log_odds)
        return loss, 2 * L2_PENALTY * log_strengths + residuals.sum(0) - residuals.sum(1)

    log_strengths = minimize(compute_loss_and_gradient, np.zeros(len(win_counts)), jac=True).x
    ratings = pd.Series(log_strengths * ELO_SCALE / np.log(10), errors.columns)
    return ratings - ratings.get(ANCHOR_METHOD, ratings.mean()) + ANCHOR_RATING


def compute_leaderboard(measured: pd.DataFrame, published: pd.DataFrame) -> pd.Series:
    """Return all ratings in descending order, from two frames of errors of shape (table, method).

    Only the measured tables count. Each measured model is rated separately against the published
    ones, so that its rating is independent of the other measured models.
    """
    published = published.loc[measured.index].dropna(axis=1, how="all")
    pools = [compute_ratings(published.assign(measured=measured[name])) for name in measured]
    measured_ratings = pd.Series([pool["measured"] for pool in pools], measured.columns)
    published_ratings = pools[0].drop("measured")
    return pd.concat([measured_ratings, published_ratings]).sort_values(ascending=False)
