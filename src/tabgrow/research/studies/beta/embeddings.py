"""Figure 9: t-SNE plots of test rows, before and after several of the encoders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.manifold import TSNE
from sklearn.model_selection import train_test_split
from torch import Tensor

from tabgrow.data.frame import Frame
from tabgrow.ensemble.encoders.network import EncoderNetwork
from tabgrow.ensemble.recipe import Recipe
from tabgrow.estimators.classifier import TabGrowClassifier
from tabgrow.research.benchmark.plots import write_figure
from tabgrow.research.benchmark.tables import read_table

PLOTTED_ENCODER_COUNT = 3
MAX_PLOTTED_ROWS = 1000


def plot_embeddings(
    table_paths: Sequence[Path], image_path: Path, recipe: Recipe, model_parameters: dict[str, Any]
) -> None:
    """Write a figure with a row of scatter plots for each table, colored by class."""
    column_count = 1 + PLOTTED_ENCODER_COUNT
    with write_figure(image_path, len(table_paths), column_count, axes_inches=(3, 3)) as grid:
        for axes, table_path in zip(grid, table_paths, strict=True):
            X, y = read_table(table_path)
            test_count = min(MAX_PLOTTED_ROWS, len(y) // 5)
            X_train, X_test, y_train, y_test = train_test_split(
                X, y, test_size=test_count, random_state=0
            )
            model = TabGrowClassifier(mode=recipe, **model_parameters).fit(X_train, y_train)
            embeddings = _compute_embeddings(model, X_test)
            colors = [f"C{label % 10}" for label in y_test]
            for ax, (title, embedding) in zip(axes, embeddings.items(), strict=True):
                tsne = TSNE(perplexity=min(30, test_count / 4), random_state=0)
                points = tsne.fit_transform(embedding.numpy())
                ax.scatter(points[:, 0], points[:, 1], c=colors, s=4)
                ax.set(title=f"{table_path.stem}: {title}", xticks=[], yticks=[])


def _compute_embeddings(model: TabGrowClassifier, X: pd.DataFrame) -> dict[str, Tensor]:
    """Return the scaled input and the outputs of the first encoders, by plot title."""
    encoders = model.ensemble_.encoders
    assert encoders is not None
    network = encoders.columns
    assert isinstance(network, EncoderNetwork)
    frame = Frame(X)
    x = torch.as_tensor(model.model_.schema.encode(frame, model._resolve_columns(frame)))
    outputs = {f"encoder {index + 1}": network(x, index) for index in range(PLOTTED_ENCODER_COUNT)}
    return {"input": network.inputs(x)} | outputs
