"""Gradient-boosted trees, by XGBoost, which no other module uses. They run on the CPU."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.protocol import Support

if TYPE_CHECKING:
    import xgboost

MAX_NATIVE_LEVELS = 100  # the codes of a category with more are split as numbers
MAX_ONE_HOT_LEVELS = 8


@dataclass(frozen=True)
class TreeSettings:
    """XGBoost's parameters of the same names."""

    learning_rate: float = 0.08
    max_depth: int = 6
    max_bin: int = 128
    colsample_bynode: float = 0.3
    subsample: float = 1.0
    min_child_weight: float = 1.0
    reg_lambda: float = 5.0


class TreeRows(NamedTuple):
    """Labeled rows, in the arrays that XGBoost takes."""

    x: NDArray[np.float32]
    y: NDArray[Any]
    weight: NDArray[np.float32]
    is_categorical: NDArray[np.bool_]
    class_count: int  # 0 for regression

    @classmethod
    def from_support(cls, rows: Support) -> TreeRows:
        is_categorical = rows.categorical & ~(rows.x >= MAX_NATIVE_LEVELS).any(0)
        return cls(
            _convert_features(rows.x, is_categorical),
            rows.y.cpu().numpy(),
            rows.weight.float().cpu().numpy(),
            is_categorical.cpu().numpy(),
            rows.n_classes,
        )

    def select_rows(self, indices: NDArray[Any]) -> TreeRows:
        return self._replace(x=self.x[indices], y=self.y[indices], weight=self.weight[indices])


@dataclass(frozen=True, eq=False)
class Booster:
    content: Tensor  # (byte,) XGBoost's model file, in its stable UBJSON format
    is_categorical: Tensor  # (feature,)

    @property
    def round_count(self) -> int:
        return self._model.num_boosted_rounds()

    def predict_margins(self, x: Tensor) -> Tensor:
        """Return (row, output) in float64: means, the second class's log odds, or more logits."""
        features = _convert_features(x, self.is_categorical.to(x.device))
        margins = self._model.inplace_predict(features, predict_type="margin")
        return torch.as_tensor(margins, device=x.device).double().view(len(x), -1)

    def compute_feature_gains(self) -> NDArray[np.float64]:
        gains = np.zeros(len(self.is_categorical))
        for name, gain in self._model.get_score(importance_type="total_gain").items():
            gains[int(name.removeprefix("f"))] = gain
        return gains

    def validate_state(self) -> None:
        if self._model.num_features() != len(self.is_categorical):
            raise ValueError(f"trees do not have the expected {len(self.is_categorical)} features")

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit `_model`, since XGBoost's pickles depend on its version."""
        return Booster, (self.content, self.is_categorical)

    @cached_property
    def _model(self) -> xgboost.Booster:
        """It predicts on one thread, as the jobs of an ensemble run in parallel."""
        import xgboost

        content = bytearray(self.content.cpu().numpy())
        return xgboost.Booster({"nthread": 1}, model_file=content)


def train_booster(
    rows: TreeRows,
    settings: TreeSettings,
    max_rounds: int,
    *,
    seed: int = 0,
    thread_count: int = 1,
    validation_rows: TreeRows | None = None,
    should_stop: Callable[[list[float]], bool] = lambda losses: False,
) -> Booster:
    """Return the trees up to the round with the lowest validation loss, or else all of them.

    `should_stop` gets each round's mean log loss or squared error on `validation_rows` so far.
    """
    import xgboost

    def make_matrix(matrix_type: Any, source: TreeRows, **options: Any) -> Any:
        return matrix_type(
            source.x,
            source.y,
            weight=source.weight,
            feature_types=["c" if flag else "q" for flag in source.is_categorical],
            enable_categorical=True,
            nthread=thread_count,
            **options,
        )

    matrices = [make_matrix(xgboost.QuantileDMatrix, rows, max_bin=settings.max_bin)]
    if validation_rows is not None:
        matrices.append(make_matrix(xgboost.DMatrix, validation_rows))
    parameters = asdict(settings) | _make_objective(rows.class_count)
    parameters |= {"max_cat_to_onehot": MAX_ONE_HOT_LEVELS, "nthread": thread_count, "seed": seed}
    model = xgboost.Booster(parameters, matrices)
    losses: list[float] = []
    for round_index in range(max_rounds):
        model.update(matrices[0], round_index)
        if validation_rows is not None:
            metric = float(model.eval(matrices[1]).rpartition(":")[2])
            losses.append(metric if rows.class_count else metric**2)
            if should_stop(losses):
                break
    if losses:
        model = model[: int(np.argmin(losses)) + 1]
    content = torch.frombuffer(model.save_raw("ubj"), dtype=torch.uint8)
    return Booster(content, torch.as_tensor(rows.is_categorical))


def convert_to_log_proba(margins: Tensor) -> Tensor:
    """Two classes have one margin, and the first class's logit is 0."""
    return pad(margins, (int(margins.shape[1] == 1), 0)).log_softmax(1)


def _convert_features(x: Tensor, is_categorical: Tensor) -> NDArray[np.float32]:
    """An unknown level has a negative code, which XGBoost rejects, so it becomes missing."""
    return x.float().masked_fill(is_categorical & (x < 0), torch.nan).contiguous().cpu().numpy()


def _make_objective(class_count: int) -> dict[str, Any]:
    if class_count <= 2:
        return {"objective": "binary:logistic" if class_count else "reg:squarederror"}
    # One tree with a vector in each leaf is faster than a tree for each class.
    return {
        "objective": "multi:softprob",
        "num_class": class_count,
        "multi_strategy": "multi_output_tree",
    }
