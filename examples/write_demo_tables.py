"""Write the demo's CSV files, from scikit-learn's breast cancer data, to the given directory.

The scenario is a clinic that starts to record more measurements.

train.csv   Five feature columns and the diagnosis.
later.csv   All thirty columns, with a diagnosis for the first 40 rows only.
new.csv     All thirty columns and no diagnosis.
broken.csv  new.csv with one column in a different unit.
month.csv   The rows of later.csv and new.csv, each with its diagnosis.
gone.csv    A training row to delete.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.utils import shuffle

BASE_COLUMN_INDICES = [1, 4, 5, 8, 9]
TRAIN_END = 220
LABELLED_END = 260
LATER_END = 426

dataset = load_breast_cancer()
names = dataset.feature_names
X, y = shuffle(dataset.data, dataset.target_names[dataset.target], random_state=0)


def make_labelled_rows(header, features, labels):
    rows = [[*row, label] for row, label in zip(features, labels, strict=True)]
    return [[*header, "diagnosis"], *rows]


partial_labels = np.where(np.arange(len(y)) < LABELLED_END, y, "")
rescaled = X[LATER_END:].copy()
rescaled[:, 1] *= 100
files = {
    "train.csv": make_labelled_rows(
        names[BASE_COLUMN_INDICES], X[:TRAIN_END, BASE_COLUMN_INDICES], y[:TRAIN_END]
    ),
    "later.csv": make_labelled_rows(
        names, X[TRAIN_END:LATER_END], partial_labels[TRAIN_END:LATER_END]
    ),
    "new.csv": [names, *X[LATER_END:]],
    "broken.csv": [names, *rescaled],
    "month.csv": make_labelled_rows(names, X[TRAIN_END:], y[TRAIN_END:]),
    "gone.csv": [names, X[0]],
}
output_directory = Path(sys.argv[1])
output_directory.mkdir(exist_ok=True)
for file_name, rows in files.items():
    with open(output_directory / file_name, "w", newline="") as file:
        csv.writer(file).writerows(rows)
