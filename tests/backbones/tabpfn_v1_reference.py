"""Write a random checkpoint with the upstream TabPFN v1 package, and that package's predictions.

It runs in a separate process, because the package has the same name as its successor.
"""

import sys
import typing
from functools import partial
from pathlib import Path

import numpy as np
import sklearn.utils.validation as validation
import torch


def call_with_renamed_argument(check, *arguments, force_all_finite, **options):
    return check(*arguments, ensure_all_finite=force_all_finite, **options)


def main(directory):
    torch.nn.modules.transformer.Optional = typing.Optional  # or the import fails
    from tabpfn.encoders import Linear
    from tabpfn.scripts import transformer_prediction_interface as interface
    from tabpfn.transformer import TransformerModel

    interface.check_X_y = partial(call_with_renamed_argument, validation.check_X_y)
    interface.check_array = partial(call_with_renamed_argument, validation.check_array)

    torch.manual_seed(0)
    encoder = Linear(100, 32, replace_nan_by_zero=True)
    model = TransformerModel(encoder, 10, 32, 2, 64, 2, y_encoder=Linear(1, 32))
    for parameter in model.parameters():
        if not parameter.any():  # with its zero-initialized layers, the model ignores its support
            torch.nn.init.normal_(parameter, std=0.3)
    model.criterion = torch.nn.CrossEntropyLoss(weight=torch.ones(10))
    config = {"emsize": 32, "nhead": 2, "nlayers": 2, "nhid_factor": 2, "dropout": 0.0}
    config |= {"num_features": 100, "max_num_classes": 10, "efficient_eval_masking": True}
    config |= {"differentiable_hps_as_style": False, "normalize_to_ranking": False}
    config |= {"normalize_by_used_features": True}
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    (directory / "models_diff").mkdir()
    path = directory / "models_diff" / "prior_diff_real_checkpoint_n_0_epoch_42.cpkt"
    torch.save((state, None, config), path)

    rows = np.load(directory / "rows.npz")
    estimator = interface.TabPFNClassifier(
        base_path=directory,
        N_ensemble_configurations=1,
        no_preprocess_mode=True,
        multiclass_decoder="none",
        feature_shift_decoder=False,
    )
    np.save(
        directory / "proba.npy", estimator.fit(rows["x"], rows["y"]).predict_proba(rows["queries"])
    )
    path.rename(directory / "tabpfn-v1.ckpt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
