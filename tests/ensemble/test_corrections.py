"""Duplicate counts."""

import numpy as np
from sklearn.metrics import log_loss

from tabgrow import TabGrowClassifier


def test_duplicate_counts_override_members_only_if_labels_agree(rng):
    x, indices = rng.normal(size=(150, 3)), rng.integers(150, size=400)
    labels, seen = rng.integers(2, size=150), np.unique(indices)
    consistent = TabGrowClassifier().fit(x[indices], labels[indices])
    assert log_loss(labels[seen], consistent.predict_proba(x[seen])) < 0.15
    random = TabGrowClassifier().fit(x[indices], rng.integers(2, size=400))
    assert random.predict_proba(x[seen])[:, 1].std() < 0.1
