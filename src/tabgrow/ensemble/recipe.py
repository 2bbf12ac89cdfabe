"""The configuration of a fit, and the named recipes that `mode` selects."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tabgrow.backbones.adapters.class_recipe import ClassRecipe
from tabgrow.utils.literals import check_literal_fields

# The backbone on the raw features, that stacked with encoders, or encoders as in BETA's paper.
Strategy = Literal["backbone_only", "stacked", "encoders_only"]
DEFAULT_CLASS_RECIPE = ClassRecipe(length=8, symbols=10)
# A table has little noise if the validation loss is under this fraction of a constant's.
LOW_NOISE_FRACTION = 0.3


@dataclass(frozen=True)
class EncoderRecipe:
    """The architecture and training of BETA's encoders. The defaults are those of "beta".

    Parameters
    ----------
    paths : int, default=16
        The number of encoders.
    kind : {"mlp", "raw", "shuffled"}, default="mlp"
        "raw" has no network, and "shuffled" only permutes the columns: the paper's baselines.
    hidden : int, default=100
        The width of the hidden layer.
    latent : int or None, default=None
        The width of the output. None uses the backbone's `limits.latent`.
    batch_ensemble : bool, default=True
        False makes all encoders share one network.
    frequencies : int, default=16
        The number of frequencies in the periodic embedding of a number. 0 disables it.
    highest_frequency : float, default=3.0
        Its initial highest frequency, in cycles per standard deviation.
    embedding : int, default=8
        The width of that embedding.
    dropout : float, default=0.1
    through : {"backbone", "vote"}, default="backbone"
        "backbone" trains through the backbone, and predicts from one context per encoder. "vote"
        trains through soft nearest neighbors, and predicts with them within routed partitions.
    contexts : {"bootstrap", "subsample", "nearest"}, default="bootstrap"
        "subsample" draws one sample for all encoders, and "nearest" a context for each query.
    shared_context : bool, default=True
        Whether all encoders use the same context in a training step.
    averaging : {"uniform", "confidence"}, default="uniform"
    context_rows : int, default=1000
    check_rows : int, default=1000
        The size of the contexts from which the validation rows are predicted.
    query_rows : int, default=1024
        The number of queries in a training step.
    learning_rate : float, default=0.003
    backbone_learning_rate : float, default=0.0
        Above 0, a copy of the backbone is fine-tuned too.
    weight_decay : float, default=1e-5
    memory : float, default=0.0
        The decay of the exponential moving average of the weights, which is what is validated.
    steps : int, default=100
    steps_per_check : int, default=5
        The number of training steps between validations.
    patience : int, default=3
        Training stops after this many validations without a lower loss.
    fewest_rows : int, default=0
        A table with fewer unique rows gets no encoders.
    """

    paths: int = 16
    kind: Literal["mlp", "raw", "shuffled"] = "mlp"
    hidden: int = 100
    latent: int | None = None
    batch_ensemble: bool = True
    frequencies: int = 16
    highest_frequency: float = 3.0
    embedding: int = 8
    dropout: float = 0.1
    through: Literal["backbone", "vote"] = "backbone"
    contexts: Literal["bootstrap", "subsample", "nearest"] = "bootstrap"
    shared_context: bool = True
    averaging: Literal["uniform", "confidence"] = "uniform"
    context_rows: int = 1000
    check_rows: int = 1000
    query_rows: int = 1024
    learning_rate: float = 3e-3
    backbone_learning_rate: float = 0.0
    weight_decay: float = 1e-5
    memory: float = 0.0
    steps: int = 100
    steps_per_check: int = 5
    patience: int = 3
    fewest_rows: int = 0

    def __post_init__(self) -> None:
        check_literal_fields(self)
        if self.through == "vote" and (self.kind != "mlp" or self.backbone_learning_rate):
            raise ValueError(
                'through="vote" needs kind="mlp" and backbone_learning_rate=0, not '
                f"{self.kind!r} and {self.backbone_learning_rate}."
            )

    @property
    def is_trainable(self) -> bool:
        return self.kind == "mlp" or self.backbone_learning_rate > 0


@dataclass(frozen=True)
class SolveRecipe:
    """The global context of a large table, for a backbone whose cost is linear in the rows.

    Parameters
    ----------
    rounds : int, default=6
        The backbone's rounds of kernel tuning.
    tuning_rows : int, default=40000
        The maximum number of rows that the kernel is learned from. A wide table uses fewer.
    ascents : int, default=6
        The steps of marginal-likelihood ascent for a second, refined kernel. 0 omits it.
    routings : int, default=2
        The maximum number of members with local contexts. It replaces `Recipe.routings`.
    rows_in_routings : int, default=20000
        The rows in all of those members together, so a larger table gets fewer, but at least one.
    routed_rows : int, default=400000
        A larger table gets no local contexts.
    context_rows : int, default=1000
        The size of each local context.
    max_rows : int or None, default=None
        The global context of a larger table has a sample of this many rows. None gives it all.
    selects_kernel : bool, default=False
        Whether to refine only the kernel with the lower validation loss, in place. Over `max_rows`
        rows that kernel is the only one, and is not refined. It needs `routings=0`.
    """

    rounds: int = 6
    tuning_rows: int = 40_000
    ascents: int = 6
    routings: int = 2
    rows_in_routings: int = 20_000
    routed_rows: int = 400_000
    context_rows: int = 1000
    max_rows: int | None = None
    selects_kernel: bool = False

    def __post_init__(self) -> None:
        if self.rounds < 2 or min(self.tuning_rows, self.context_rows) < 10:
            raise ValueError(
                f"rounds must be 2 or more, and tuning_rows and context_rows 10 or more: {self}."
            )
        if self.selects_kernel and self.routings:
            raise ValueError(f"selects_kernel=True needs routings=0, not {self.routings}.")


FAST_SOLVE_RECIPE = SolveRecipe(rounds=4, tuning_rows=4000, ascents=0, routings=0, max_rows=16_000)


@dataclass(frozen=True)
class TreeRecipe:
    """The gradient-boosted trees of a large table.

    Parameters
    ----------
    boosters : int, default=2
        The number of boosters that are averaged, or half as many over 50,000 rows or where the
        kernels leave under 30% of the loss. Each stops early on other rows.
    learning_rate : float, default=0.08
        That for up to 100,000 rows and two classes. It doubles for ten times the rows, and for
        four times the classes.
    """

    boosters: int = 2
    learning_rate: float = 0.08

    def __post_init__(self) -> None:
        if self.boosters < 1 or not 0 < self.learning_rate <= 1:
            raise ValueError(f"boosters must be 1 or more, and learning_rate in (0, 1]: {self}.")


@dataclass(frozen=True)
class NetworkRecipe:
    """The multilayer perceptrons of a table.

    Parameters
    ----------
    count : int, default=1
        The number of networks that are averaged, for a large table. It doubles where `max_steps`
        allows fewer than `epochs`.
    epochs : int, default=20
        The maximum number of passes over the rows, within 600 to `max_steps` steps.
    max_steps : int, default=3000
    max_unexplained : float, default=0.3
        Up to 200,000 rows, a large table gets networks only if
        the kernels' validation loss is under this
        fraction of a constant prediction's. On a noisier table they gain little.
    """

    count: int = 1
    epochs: int = 20
    max_steps: int = 3000
    max_unexplained: float = LOW_NOISE_FRACTION

    def __post_init__(self) -> None:
        if min(self.count, self.epochs, self.max_steps) < 1:
            raise ValueError(f"count, epochs and max_steps must be 1 or more: {self}.")


@dataclass(frozen=True)
class Recipe:
    """The members that a model gets. Pass one as `mode=` to experiment.

    Parameters
    ----------
    whole_rows : int, default=2000
        A table of up to this many unique rows is small, and is a single context.
    halvings : int, default=0
        The number of further members for a small table, each routed to two overlapping halves.
    ascents : int, default=0
        The steps of marginal-likelihood ascent for a small table's refined kernel. 0 omits it.
    class_kernels : int, default=0
        A small table with 3 to this many classes also gets a one-vs-rest kernel for each.
    context_rows : int, default=1500
        The size of each routed context.
    overlap : float, default=1.3
        The mean number of contexts that hold a training row, in each routing.
    routings : int, default=2
        The number of routed members for a large table. 0 makes a model of encoders only.
    routed_rows : int, default=450000
        The rows in all of those members together, so a larger table gets fewer, but at least one.
    rounds : int or None, default=None
        The built-in backbone's rounds for each context. None continues while the loss falls.
    context_mib : int, default=1024
        The memory budget for contexts built by `fit`, and again for those built on demand.
    encoders : EncoderRecipe or None, default=None
    classes : ClassRecipe, default=ClassRecipe(length=8, symbols=10)
    held_out_share : float, default=0.1
        The fraction of rows that is used for validation.
    most_held_out : int, default=3000
        The maximum number of validation rows.
    solve : SolveRecipe or None, default=None
        None gives a large table only routed contexts.
    combinations : bool, default=False
        Whether to search for generated features of several columns.
    trees : TreeRecipe or None, default=None
    forest_trees : int, default=0
        The number of extremely randomized trees. 0 omits them.
    networks : NetworkRecipe or None, default=None
    stacking_folds : int, default=0
        From 2, a small table also gets the forest and networks, with weights from cross-validation
        on this many folds.
    """

    whole_rows: int = 2000
    halvings: int = 0
    ascents: int = 0
    class_kernels: int = 0
    context_rows: int = 1500
    overlap: float = 1.3
    routings: int = 2
    routed_rows: int = 450_000
    rounds: int | None = None
    context_mib: int = 1024
    encoders: EncoderRecipe | None = None
    classes: ClassRecipe = DEFAULT_CLASS_RECIPE
    held_out_share: float = 0.1
    most_held_out: int = 3000
    solve: SolveRecipe | None = None
    combinations: bool = False
    trees: TreeRecipe | None = None
    forest_trees: int = 0
    networks: NetworkRecipe | None = None
    stacking_folds: int = 0

    def __post_init__(self) -> None:
        if self.routings < 1 and self.encoders is None:
            raise ValueError(
                f"A recipe needs routings or encoders, but has routings={self.routings} and "
                "encoders=None."
            )
        if self.rounds is not None and self.rounds < 2:
            raise ValueError(f"rounds must be None, or 2 or more, not {self.rounds}.")
        if not 0 < self.held_out_share <= 0.5:
            raise ValueError(f"held_out_share must be in (0, 0.5], not {self.held_out_share}.")
        if not 1 <= self.overlap <= self.context_rows / 2:
            raise ValueError(f"overlap must be from 1 to context_rows / 2, not {self.overlap}.")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Recipe:
        """The inverse of `dataclasses.asdict`."""
        encoders, solve, trees = stored["encoders"], stored.get("solve"), stored.get("trees")
        return replace(
            cls(**stored),
            encoders=encoders and EncoderRecipe(**encoders),
            classes=ClassRecipe(**stored["classes"]),
            solve=solve and SolveRecipe(**solve),
            trees=trees and TreeRecipe(**trees),
            networks=(networks := stored.get("networks")) and NetworkRecipe(**networks),
        )

    def select_strategy(self, unique_row_count: int) -> Strategy:
        if self.routings < 1:
            return "encoders_only"
        if self.encoders is not None and unique_row_count >= self.encoders.fewest_rows:
            return "stacked"
        return "backbone_only"

    def limit_context_rows(self, max_rows: int) -> Recipe:
        """Return the recipe in which no context of the backbone has more than `max_rows` rows."""
        encoders = self.encoders
        if encoders is not None and encoders.through == "backbone":
            encoders = replace(
                encoders,
                context_rows=min(encoders.context_rows, max_rows),
                check_rows=min(encoders.check_rows, max_rows),
            )
        return replace(
            self,
            whole_rows=min(self.whole_rows, max_rows),
            context_rows=min(self.context_rows, max_rows),
            encoders=encoders,
        )

    @property
    def has_stacked_members(self) -> bool:
        """Whether it has members without a context, which a large table weights by validation."""
        return bool(self.trees or self.forest_trees or self.networks)

    @property
    def surrogate(self) -> Recipe:
        """The recipe of one member, which approximates the full model in cross-validation."""
        return replace(
            self,
            halvings=0,
            ascents=0,
            class_kernels=0,
            routings=1,
            encoders=None,
            solve=self.solve and FAST_SOLVE_RECIPE,
            combinations=False,
            trees=None,
            forest_trees=0,
            networks=None,
            stacking_folds=0,
        )


RECIPES = {
    "instant": Recipe(
        whole_rows=1500,
        context_rows=1000,
        routings=1,
        rounds=3,
        solve=SolveRecipe(rounds=4, tuning_rows=4000, ascents=0, routings=0),
        combinations=True,
    ),
    "auto": Recipe(
        ascents=5,
        routings=3,
        solve=replace(FAST_SOLVE_RECIPE, ascents=4, selects_kernel=True),
        combinations=True,
        trees=TreeRecipe(),
        forest_trees=64,
        networks=NetworkRecipe(),
    ),
    "best": Recipe(
        ascents=6,
        class_kernels=10,
        routings=3,
        solve=SolveRecipe(tuning_rows=16_000, routings=0, max_rows=200_000),
        combinations=True,
        trees=TreeRecipe(boosters=6, learning_rate=0.04),
        forest_trees=192,
        networks=NetworkRecipe(count=3, epochs=40, max_steps=5000, max_unexplained=2),
        stacking_folds=5,
        encoders=EncoderRecipe(
            paths=2,
            hidden=128,
            latent=32,
            highest_frequency=10.0,
            through="vote",
            shared_context=False,
            check_rows=4000,
            query_rows=512,
            learning_rate=0.02,
            weight_decay=0.05,
            memory=0.98,
            steps=800,
            steps_per_check=50,
            fewest_rows=8000,
        ),
    ),
    "beta": Recipe(
        routings=0,
        rounds=3,
        encoders=EncoderRecipe(),
        classes=ClassRecipe(),
        held_out_share=0.2,
        most_held_out=1000,
    ),
}


def resolve_recipe(mode: str | Recipe) -> Recipe:
    if isinstance(mode, Recipe):
        return mode
    if mode not in list(RECIPES):
        raise ValueError(f"mode must be one of {list(RECIPES)} or a Recipe, not {mode!r}.")
    return RECIPES[mode]
