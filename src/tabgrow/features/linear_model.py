"""Ridge-penalized linear models on a `Basis`, which are stable where a kernel would fit noise.

Each `fit_*_path` function returns one model per penalty. Penalties are in decreasing order, so
that each solution initializes the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tabgrow.backbones.deterministic import compute_cumsum
from tabgrow.backbones.protocol import Support
from tabgrow.features.basis import Basis
from tabgrow.features.glm import GAUSSIAN, POISSON, fit_glm, fit_multinomial

MAX_POISSON_ROWS = 20_000


class LinearModel(NamedTuple):
    basis: Basis
    coefficients: Tensor  # (feature + 1, output); the intercept is last

    def predict(self, x: Tensor) -> Tensor:
        """Return the linear predictor, of shape (row, output)."""
        return self.basis.build_design_matrix(x.double()) @ self.coefficients


class PoissonModel(NamedTuple):
    """A quasi-Poisson regression: E[y] = origin + scale * exp(linear predictor).

    Its predictions sum to the labels, whatever their distribution.
    """

    linear: LinearModel
    origin: float  # the end of the labels' range on the side of their shorter tail
    scale: float
    max_exponent: float  # keeps predictions within the labels' range

    def predict(self, x: Tensor) -> Tensor:
        """Return the mean, of shape (row,)."""
        exponent = self.linear.predict(x)[:, 0].clamp(max=self.max_exponent)
        return self.origin + self.scale * exponent.exp()


def fit_least_squares_path(rows: Support, penalties: Sequence[float]) -> list[LinearModel]:
    basis, design, y, weight = _build_problem(rows)
    return [
        LinearModel(basis, fit_glm(GAUSSIAN, design, y, weight, penalty * basis.penalties))
        for penalty in penalties
    ]


def fit_logistic_path(rows: Support, penalties: Sequence[float]) -> list[LinearModel]:
    basis, design, y, weight = _build_problem(rows)
    coefficients = design.new_zeros(design.shape[1], y.shape[1])
    models = []
    for penalty in penalties:
        # The log loss has about a third of the curvature of the squared error.
        ridge = penalty * basis.penalties / 3 + 1e-5
        coefficients = fit_multinomial(design, y, weight, ridge, coefficients)
        models.append(LinearModel(basis, coefficients))
    return models


def fit_poisson_path(rows: Support, y: Tensor, penalties: Sequence[float]) -> list[PoissonModel]:
    """`y` (row,) is in the target's original units, and replaces `rows.y`."""
    is_included = rows.weight > 0
    x, y, weight = rows.x[is_included], y[is_included], rows.weight[is_included].double()
    mean = weight @ y / weight.sum()
    origin = find_short_tail_end(y, mean)
    scale = mean - origin
    relative = ((y - origin) / scale).nan_to_num(1.0, 1.0, 1.0)
    if len(y) > MAX_POISSON_ROWS:
        is_drawn, weight = _draw_importance_sample(weight, 1 + relative)
        x, relative = x[is_drawn], relative[is_drawn]
    weight = weight / weight.sum()

    basis = Basis.from_targets(x, rows.categorical, (weight * (relative - 1))[:, None])
    design = basis.build_design_matrix(x.double())
    max_exponent = float(relative.max().log())
    coefficients = None
    models = []
    for penalty in penalties:
        ridge = penalty * basis.penalties
        coefficients = fit_glm(
            POISSON, design, relative[:, None], weight, ridge, initial=coefficients
        )
        linear = LinearModel(basis, coefficients)
        models.append(PoissonModel(linear, float(origin), float(scale), max_exponent))
    return models


def find_short_tail_end(y: Tensor, mean: Tensor) -> Tensor:
    """Return the minimum or the maximum of `y`, whichever is closer to `mean`."""
    return y.min() if y.max() - mean >= mean - y.min() else y.max()


def _build_problem(rows: Support) -> tuple[Basis, Tensor, Tensor, Tensor]:
    """Return the basis, the design matrix, the targets, and row weights that sum to 1."""
    weight = (rows.weight / rows.weight.sum()).double()
    y = rows.targets.double()
    basis = Basis.from_targets(rows.x, rows.categorical, (y - weight @ y) * weight[:, None])
    return basis, basis.build_design_matrix(rows.x.double()), y, weight


def _draw_importance_sample(weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask of a systematic sample, and the inverse-probability weights of its rows."""
    positions = compute_cumsum(weight * importance) / (weight @ importance) * MAX_POISSON_ROWS
    draw_counts = positions.floor().diff(prepend=positions.new_zeros(1))
    is_drawn = draw_counts > 0
    return is_drawn, (draw_counts / importance)[is_drawn]
