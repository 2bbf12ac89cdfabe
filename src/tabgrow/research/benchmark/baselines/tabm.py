"""TabM with piecewise-linear embeddings, its package's default settings and early stopping."""

import copy
import itertools
from typing import Any, Self

import pandas as pd
import torch
from rtdl_num_embeddings import PiecewiseLinearEmbeddings, compute_bins
from sklearn.base import BaseEstimator
from sklearn.preprocessing import QuantileTransformer
from tabm import TabM
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

from tabgrow.research.benchmark.baselines.classical import build_numeric_pipeline
from tabgrow.research.benchmark.tables import split_fold

BATCH_SIZE = 256
EARLY_STOPPING_EPOCHS = 16  # without a lower validation loss


def build_tabm(X: pd.DataFrame, thread_count: int) -> Any:
    torch.set_num_threads(thread_count)
    scaler = QuantileTransformer(
        n_quantiles=max(10, min(1000, len(X) // 30)), output_distribution="normal", random_state=0
    )
    return build_numeric_pipeline(X, scaler, _TabMClassifier())


class _TabMClassifier(BaseEstimator):  # type: ignore[misc]
    def fit(self, X: Any, y: Any) -> Self:
        torch.manual_seed(0)
        train_indices, validation_indices = map(torch.as_tensor, split_fold(y))
        x = torch.tensor(X).float()
        classes, labels = torch.tensor(y).unique(return_inverse=True)
        x_train, y_train = x[train_indices], labels[train_indices]
        self._initialize_network(x_train, len(classes))

        optimizer = torch.optim.AdamW(self.network_.parameters(), 2e-3, weight_decay=3e-4)
        best_loss = torch.inf
        best_epoch = 0
        best_state = self.network_.state_dict()
        for epoch in itertools.count():
            self._train_epoch(optimizer, x_train, y_train)
            proba = torch.tensor(self.predict_proba(x[validation_indices]))
            loss = float(nll_loss(proba.log(), labels[validation_indices]))
            if loss < best_loss - 1e-4:
                best_loss = loss
                best_epoch = epoch
                best_state = copy.deepcopy(self.network_.state_dict())
            if epoch - best_epoch >= EARLY_STOPPING_EPOCHS:
                break
        self.network_.load_state_dict(best_state)
        return self

    @torch.no_grad()
    def predict_proba(self, X: Any) -> Any:
        self.network_.eval()
        batches = torch.as_tensor(X).float().split(BATCH_SIZE)
        probas = [self._compute_logits(batch).softmax(2).mean(1) for batch in batches]
        return torch.cat(probas).numpy()

    def _initialize_network(self, x: Tensor, class_count: int) -> None:
        """Treat binary columns as categorical, and ignore constant ones."""
        unique_counts = torch.tensor([len(column.unique()) for column in x.T])
        self.is_numeric_ = unique_counts > 2
        self.is_binary_ = unique_counts == 2
        self.binary_maxima_ = x[:, self.is_binary_].amax(0)
        embeddings = None
        if self.is_numeric_.any():
            bins = compute_bins(x[:, self.is_numeric_], n_bins=48)
            embeddings = PiecewiseLinearEmbeddings(bins, 16, activation=False, version="B")
        self.network_ = TabM.make(
            n_num_features=int(self.is_numeric_.sum()),
            cat_cardinalities=[2] * int(self.is_binary_.sum()),
            num_embeddings=embeddings,
            d_out=class_count,
        )

    def _train_epoch(self, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
        self.network_.train()
        for row_indices in torch.randperm(len(x)).split(BATCH_SIZE):
            # The loss is the mean of the members' losses, not the loss of their mean.
            logits = self._compute_logits(x[row_indices]).mT
            labels = y[row_indices, None].expand(-1, logits.shape[2])
            optimizer.zero_grad()
            cross_entropy(logits, labels).backward()
            torch.nn.utils.clip_grad_norm_(self.network_.parameters(), 1.0)
            optimizer.step()

    def _compute_logits(self, x: Tensor) -> Tensor:
        """Return logits of shape (row, member, class)."""
        numeric = x[:, self.is_numeric_]
        binary = (x[:, self.is_binary_] == self.binary_maxima_).long()
        return self.network_(*(inputs if inputs.shape[1] else None for inputs in (numeric, binary)))
