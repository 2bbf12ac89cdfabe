"""Load an estimator from a model file.

A compact model needs neither PyTorch nor scikit-learn, so the functions for full models import
their dependencies when they are called.
"""

from __future__ import annotations  # `inspect.signature` would evaluate the TYPE_CHECKING names

import os
import stat
from typing import TYPE_CHECKING, Any

from tabgrow.estimators.compact import CompactModel
from tabgrow.estimators.prediction import BaseModel
from tabgrow.persistence import compact_file
from tabgrow.utils.array_file import ArrayFile, PathOrFile, read_arrays

if TYPE_CHECKING:
    from tabgrow.backbones.protocol import Backbone
    from tabgrow.estimators.base import BaseTabGrow
    from tabgrow.persistence.model_file import SavedModel

OWNER_READ_WRITE = 0o600


def load(
    path: PathOrFile,
    *,
    device: str = "cpu",
    backbone: str | Backbone | None = None,
    estimator: Any = None,
) -> Any:
    """Load a full or compact model that `save` wrote. This runs no code from the file.

    Parameters
    ----------
    path : str, path-like or binary file object
        The model file.
    device : str, default="cpu"
        "cpu", "cuda" or "cuda:N". A compact model always runs on the CPU.
    backbone : str or Backbone, default=None
        Needed only if the model's backbone was an object, or its checkpoint file has moved.
    estimator : classifier, default=None
        Needed only for a model that `tabgrow.grow` made from another library's classifier: that
        classifier, fitted as it was then.

    Returns
    -------
    model : estimator
        A fitted estimator of the type that was saved.

    Raises
    ------
    ValueError
        If the file is corrupt or has a newer format, or if `estimator` does not match it.
    """
    file = read_arrays(path, "model", compact_file.FILE_KIND)
    model: BaseModel
    if file.kind == compact_file.FILE_KIND:
        model = CompactModel.from_student(compact_file.read_student(file))
    else:
        model = _load_full_model(file, device, backbone, estimator)
    if os.path.isfile(file.name):
        model._permissions = stat.S_IMODE(os.stat(file.name).st_mode) | OWNER_READ_WRITE
    return model


def _load_full_model(
    file: ArrayFile, device: str, backbone: str | Backbone | None, estimator: Any
) -> BaseTabGrow:
    from tabgrow.persistence.model_file import read_model
    from tabgrow.utils.devices import resolve_device

    saved = read_model(file, resolve_device(device), backbone)
    if saved.model.ensemble is None:
        return _restore_grown_classifier(saved, estimator, file.name)
    return _restore_estimator(saved, device, backbone)


def _restore_estimator(
    saved: SavedModel, device: str, backbone: str | Backbone | None
) -> BaseTabGrow:
    from tabgrow.estimators.class_weight import deserialize_class_weight
    from tabgrow.estimators.classifier import TabGrowClassifier
    from tabgrow.estimators.regressor import TabGrowRegressor

    model = saved.model
    parameters = saved.parameters
    assert model.ensemble is not None
    estimator_class = TabGrowRegressor if model.target.regression else TabGrowClassifier
    restored = estimator_class(
        mode=parameters["mode"] or model.ensemble.recipe,
        backbone=backbone or parameters["backbone"] or model.backbone,
        roles=parameters["roles"] and dict(parameters["roles"]),
        time_limit=parameters["time_limit"],
        device=device,
        random_state=parameters["random_state"],
    )
    restored.model_ = model
    restored.has_feature_names_ = saved.has_feature_names
    if class_weight := parameters.get("class_weight"):
        assert isinstance(restored, TabGrowClassifier)
        restored.set_params(class_weight=deserialize_class_weight(class_weight, restored.classes_))
    return restored


def _restore_grown_classifier(saved: SavedModel, estimator: Any, file_name: str) -> BaseTabGrow:
    from tabgrow.estimators.external import GrownClassifier

    restored = GrownClassifier(estimator, random_state=saved.parameters["random_state"])
    restored.model_ = saved.model
    restored.has_feature_names_ = saved.has_feature_names
    if description := saved.estimator:
        restored.takes_arrays_ = description["takes_arrays"]
        restored.sample_ = description["sample"]
        if not restored._matches_saved_estimator(description["kind"]):
            raise ValueError(
                f"{file_name} was grown from a {description['kind']}, which the file does not "
                "hold. In Python, pass the same estimator, with the same fitted state, as "
                "load(path, estimator=...)."
            )
    return restored
