"""Sample tables with entities, time or distribution shift. The support precedes the queries."""

from collections.abc import Collection

import numpy as np
from numpy.random import Generator

from tabgrow.research.pretraining.prior import structures
from tabgrow.research.pretraining.prior.labels import (
    sample_heavy_tailed_targets,
    sample_labels,
    sample_score_count,
    sample_scores,
)
from tabgrow.research.pretraining.prior.latent_features import (
    sample_correlated_columns,
)
from tabgrow.research.pretraining.prior.observation import (
    sample_observation,
)
from tabgrow.research.pretraining.prior.sampling import (
    standardize_columns,
)
from tabgrow.research.pretraining.prior.tables import Table

LATENT_TRANSFORMS = {
    "entities": structures.add_entities,
    "drift": structures.add_drift,
    "seasonality": structures.add_seasonality,
    "extrapolation": structures.add_extrapolation,
}
STRUCTURE_NAMES = (*LATENT_TRANSFORMS, "missing_values", "heavy_tails")
ADDITIONAL_STRUCTURE_PROBABILITY = 0.12


def sample_structure_names(rng: Generator) -> list[str]:
    """Return one uniformly chosen structure, and each of the others with a small probability."""
    primary_name = rng.choice(STRUCTURE_NAMES)
    return [
        name
        for name in STRUCTURE_NAMES
        if name == primary_name or rng.random() < ADDITIONAL_STRUCTURE_PROBABILITY
    ]


def sample_structured_table(
    rng: Generator,
    support_count: int,
    query_count: int,
    column_count: int,
    class_count: int,
    structure_names: Collection[str],
) -> Table:
    """Return `column_count` columns, followed by any time, calendar and entity columns.

    "heavy_tails" requires a `class_count` of 0.
    """
    score_count = sample_score_count(rng, class_count)
    features = sample_correlated_columns(rng, support_count + query_count, column_count)
    latent = structures.make_latent_table(rng, features, support_count, score_count)
    if "drift" in structure_names or "seasonality" in structure_names:
        latent = latent._replace(numeric_columns=(latent.time,))
    for name, transform in LATENT_TRANSFORMS.items():
        if name in structure_names:
            latent = transform(rng, latent)

    x, label_inputs, categorical = sample_observation(rng, standardize_columns(latent.features))
    scores = sample_scores(rng, label_inputs, score_count)
    scores = standardize_columns(scores + latent.score_offsets)
    if "heavy_tails" in structure_names:
        y = sample_heavy_tailed_targets(rng, scores[:, 0])
    else:
        y = sample_labels(rng, scores, class_count)

    x = np.column_stack([x, *latent.numeric_columns, *latent.categorical_columns])
    added_counts = [len(latent.numeric_columns), len(latent.categorical_columns)]
    categorical = np.append(categorical, np.repeat([False, True], added_counts))
    if "missing_values" in structure_names:
        x = structures.mask_query_values(rng, x, support_count)
    return Table(x, y.astype(float), categorical)
