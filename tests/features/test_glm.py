"""The solvers agree with scikit-learn's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from tabgrow.features.glm import GAUSSIAN, POISSON, fit_glm, fit_multinomial

ROW_COUNT = 400
PENALTY = 8.0
RNG = np.random.default_rng(0)
DESIGN = RNG.normal(size=(ROW_COUNT, 3))
WEIGHT = RNG.uniform(0.5, 1.5, ROW_COUNT)
LINEAR = DESIGN @ [0.6, -0.4, 0]
RIDGE = torch.full((3,), PENALTY).double()


@pytest.mark.parametrize(
    ("family", "y", "reference"),
    [
        (GAUSSIAN, LINEAR + RNG.normal(size=ROW_COUNT), Ridge(PENALTY)),
        (POISSON, RNG.poisson(np.exp(LINEAR)), PoissonRegressor(alpha=PENALTY / WEIGHT.sum())),
    ],
    ids=["gaussian", "poisson"],
)
def test_fit_glm_matches_scikit_learn(family, y, reference):
    expected = reference.set_params(fit_intercept=False).fit(DESIGN, y, WEIGHT).coef_.ravel()
    design, labels, weight = (torch.tensor(array).double() for array in (DESIGN, y, WEIGHT))
    assert_allclose(
        fit_glm(family, design, labels[:, None], weight, RIDGE)[:, 0], expected, atol=1e-3
    )


def test_fit_multinomial_matches_scikit_learn():
    y = np.digitize(LINEAR + np.sin(np.arange(ROW_COUNT)), [-0.5, 0.5])
    expected = LogisticRegression(alpha=PENALTY, fit_intercept=False).fit(DESIGN, y, WEIGHT).coef_
    design, one_hot, weight = map(torch.tensor, (DESIGN, np.eye(3)[y], WEIGHT))
    actual = fit_multinomial(design, one_hot, weight, RIDGE, torch.zeros(3, 3).double())
    assert_allclose(actual.T, expected, atol=1e-3)
