"""The names that weight files and model files use for submodules and context entries.

Released files contain these strings, and the weights' fingerprint covers them, so they never
change. A context also has one entry per field of `FeatureMap`, `Kernel` and, if large, `Router`.
"""

from typing import ClassVar, Final

from tabgrow.utils.stored_names import StoredNamesModule

# Attribute name -> name in `state_dict()` and `named_parameters()`.
STORED_SUBMODULE_NAMES: Final = {
    "site_update": "observer",
    "input_projection": "read",
    "feature_projection": "from_feature",
    "column_projection": "from_column",
    "table_projection": "from_table",
    "row_projection": "from_row",
    "class_projection": "from_class",
    "query_projection": "row_to_class",
    "state_update": "remember",
    "hidden_layer": "mix",
    "weight_step_head": "weight_step",
    "scale_step_head": "scale_step",
    "shrinkage_head": "grant",
    "correction_head": "steps",
    "bandwidth_head": "bandwidths",
    "coefficient_head": "blend",
    "logit_head": "logit",
    "quantile_head": "quantiles",
}


class GaussianProcessModule(StoredNamesModule):
    """The base class of the built-in backbone's modules."""

    STORED_NAMES: ClassVar = STORED_SUBMODULE_NAMES


class ContextKey:
    """The keys of a context."""

    SCALES: Final = "scales"  # the field of `Kernel`
    TABLE_STATE: Final = "table"  # (table width,) the tuner's last recurrent state
    SITE_MEANS: Final = "site_means"  # (row, class)
    SITE_NOISE: Final = "site_noise"  # (row,)
    LOO_RESIDUAL: Final = "residual"  # (row, class)
    LOO_VARIANCE: Final = "variance"  # (row,)
    LOO_LOSS: Final = "loss"  # (row,)
    INVERSE_TEMPERATURE: Final = "boldness"  # ()
    LOGIT_SHIFT: Final = "shift"  # (class,)

    # Only after an exact solve.
    ALPHA: Final = "dual"  # (row, class)

    # Only after a partitioned solve.
    ROUTING_DIRECTIONS: Final = "directions"  # (embedding dimension, routing dimension)
    PARTITION_INDICES: Final = "neighbours"  # (partition, row)
    LANDMARK_INDICES: Final = "landmarks"  # (landmark,)
    PARTITION_ALPHAS: Final = "duals"  # (partition, its rows and then the landmarks, class)

    # The additive part. Stored after a partitioned solve, and otherwise added by `prepare_context`.
    COEFFICIENTS: Final = "coefficients"  # (feature, class)
    INTERCEPT: Final = "intercept"  # (class,)

    # Added by `prepare_context`, and never stored.
    BASELINE: Final = "baseline"  # as in `Likelihood`
    ROW_WEIGHT: Final = "row_weight"  # (row,)
    MEAN_ABSOLUTE_RESIDUAL: Final = "mean_absolute_residual"  # ()
    SMOOTH_POINTS: Final = "smooth_points"  # (dimension + 2, row) from `augment_points`
    TREE_POINTS: Final = "tree_points"  # (dimension + 2, row) from `augment_points`
    ROW_STATISTICS: Final = "row_statistics"  # (row, 3 + 2 * class) that local averages sum
    ROW_HASHES: Final = "row_hashes"  # (row,)
