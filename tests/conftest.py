import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings

from tabgrow import EncoderRecipe, Recipe, SolveRecipe, Support, TabGrowClassifier, load_backbone

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_TINY = {"paths": 2, "hidden": 16, "latent": 6, "context_rows": 100, "check_rows": 100}
# Each ensemble strategy, scaled down so that a few hundred rows count as a large table.
RECIPES = {
    "small": "auto",
    "routed": Recipe(whole_rows=100, context_rows=120),
    "stacked": Recipe(
        whole_rows=100,
        context_rows=120,
        encoders=EncoderRecipe(**_TINY, through="vote", steps=20, learning_rate=0.02),
    ),
    "global": Recipe(whole_rows=100, solve=SolveRecipe(context_rows=120), combinations=True),
    "beta": Recipe(routings=0, encoders=EncoderRecipe(**_TINY, steps=2), held_out_share=0.2),
}


def make_customers(row_count=400, seed=0):
    """Return numbers, categories and missing values, and three classes that depend on them."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "spend": rng.lognormal(6, 1, row_count).round(2),
            "plan": rng.choice(["basic", "plus", "équipe"], row_count),
            "noise": rng.normal(size=row_count).round(4),
            "shop": np.char.add("shop ", rng.integers(80, size=row_count).astype(str)),
        }
    )
    X.loc[rng.random(row_count) < 0.1, "spend"] = np.nan
    X.loc[rng.random(row_count) < 0.05, "plan"] = None
    has_left = (X["age"] < 40) & (X["plan"] != "plus")
    return X, np.where(has_left, "left", np.where(X["spend"] > 600, "upgraded", "stayed"))


@pytest.fixture
def customers():
    return make_customers()


@pytest.fixture
def unseen_customers():
    return make_customers(200, seed=1)


@pytest.fixture(scope="session")
def fitted_classifier():
    return TabGrowClassifier().fit(*make_customers())


@pytest.fixture(scope="session", params=list(RECIPES))
def strategy_mode(request):
    return RECIPES[request.param]


@pytest.fixture(scope="session")
def strategy_classifier(strategy_mode):
    return TabGrowClassifier(mode=strategy_mode).fit(*make_customers())


@pytest.fixture(scope="session")
def backbone():
    return load_backbone()


@pytest.fixture(scope="session")
def make_support():
    def build_support(x, y, n_classes=2, weight=None, categorical=()):
        x = torch.as_tensor(x, dtype=torch.float32)
        is_category = torch.zeros(x.shape[1], dtype=torch.bool)
        is_category[list(categorical)] = True
        return Support(
            x,
            torch.as_tensor(y).to(torch.long if n_classes else torch.float32),
            torch.ones(len(x)) if weight is None else torch.as_tensor(weight).float(),
            is_category,
            n_classes,
        )

    return build_support


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def randomize_zero_parameters(network):
    """Upstream initializes some layers to zero, which would give all inputs equal logits."""
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.3)
    return network.state_dict()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A directory of small random networks, built by the upstream packages."""
    from tabicl._model.tabicl import TabICL
    from tabpfn.architectures.tabpfn_v2 import get_architecture, parse_config

    directory = tmp_path_factory.mktemp("checkpoints")
    pfn = {"emsize": 16, "nhead": 2, "nlayers": 2, "max_num_classes": 10, "num_buckets": 1000}
    icl = {"embed_dim": 16, "col_num_blocks": 1, "col_nhead": 2, "col_num_inds": 4}
    icl |= {"row_num_blocks": 2, "row_nhead": 2, "row_num_cls": 2, "row_rope_interleaved": False}
    icl |= {"icl_num_blocks": 2, "icl_nhead": 2}
    configs = {
        "tabpfn-v2": pfn,
        "tabicl-v2": icl,
        "tabpfn-v2-regressor": pfn | {"max_num_classes": 0},
        "tabicl-v2-regressor": icl | {"max_classes": 0, "num_quantiles": 99},
    }
    buckets = {
        "criterion.borders": torch.linspace(-2, 2, 1001).sinh(),
        "criterion.losses_per_bucket": torch.zeros(1000),
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, config in configs.items():
            is_pfn = name.startswith("tabpfn")
            network = get_architecture(parse_config(config)[0]) if is_pfn else TabICL(**config)
            state = randomize_zero_parameters(network) | (
                buckets if name == "tabpfn-v2-regressor" else {}
            )
            torch.save({"config": config, "state_dict": state}, directory / f"{name}.ckpt")
    return directory


@pytest.fixture(scope="session")
def make_patients():
    """Three noisy measurements of one illness. `marker` is the most informative."""

    def make_table(row_count, seed, n_classes=2):
        rng = np.random.default_rng(seed)
        y = rng.integers(n_classes, size=row_count)
        X = pd.DataFrame(
            {
                "pulse": y + rng.normal(0, 0.9, row_count),
                "ward": rng.choice(["east", "west"], row_count),
                "marker": 2 * y + rng.normal(0, 0.9, row_count),
                "scan": np.where(rng.random(row_count) < 0.2 + 0.5 * (y == 1), "spots", "clear"),
            }
        )
        return X, pd.Series(np.array(["well", "ill", "worse"])[y], name="state")

    return make_table
