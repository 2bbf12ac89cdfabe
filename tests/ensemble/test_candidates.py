"""A new kind of member needs one module, such as this one, and one entry in `CANDIDATES`."""

import io
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from tabgrow import Recipe, SolveRecipe, TabGrowClassifier, load
from tabgrow.ensemble.candidates.state import Candidate
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.fitting import CANDIDATES
from tabgrow.ensemble.runtime import ONE_VS_REST_VIEW
from tabgrow.utils.codec import Record
from tabgrow.utils.tensor_codec import TENSOR

GLOBAL = Recipe(
    whole_rows=100, held_out_share=0.3, solve=SolveRecipe(rounds=2, ascents=1, routings=0)
)


class ParityJob(NamedTuple):
    query_indices: torch.Tensor
    logits: torch.Tensor
    is_multithreaded = False
    is_ready = True

    def compute_outputs(self):
        return self.logits.log_softmax(1)


@dataclass(frozen=True, eq=False)
class ParityMember:
    """Predicts from the parity of the sum of the features, which a kernel cannot learn."""

    logits: torch.Tensor  # (parity, class)
    type_tag = "parity"
    is_built = True

    def make_jobs(self, batch):
        return [ParityJob(torch.arange(len(batch.x)), self.logits[compute_parity(batch.x)])]

    def reindex_rows(self, new_indices):
        return self

    def add_rows(self, runtime, row_indices):
        return None

    def validate_state(self, row_count):
        assert len(self.logits) == 2


ParityMember.codec = Record(ParityMember, logits=TENSOR)


class ParityCandidate(Candidate):
    member_type = ParityMember

    def is_applicable(self, state):
        return state.solve is not None

    def get_prior_weight(self, state):
        return 0.1

    def fit_members(self, state):
        return [fit_parity_member(state.rows.select_rows(state.train_indices))]

    def finalize_members(self, state, members, weight):
        return [fit_parity_member(state.rows)]


def compute_parity(x):
    return x.sum(1).round().long() % 2


def fit_parity_member(rows):
    counts = torch.bincount(2 * compute_parity(rows.x) + rows.y, minlength=4).view(2, 2)
    return ParityMember((counts + 1).double().log())


def make_parity_table(row_count, seed):
    x = np.random.default_rng(seed).integers(2, size=(row_count, 16))
    return x, x.sum(1) % 2


@pytest.fixture
def parity_candidate():
    CANDIDATES.append(ParityCandidate())
    yield
    CANDIDATES.pop()


@pytest.mark.usefixtures("parity_candidate")
def test_new_member_type_is_stacked_saved_updated_and_explained():
    (X, y), (X_test, y_test) = make_parity_table(320, seed=0), make_parity_table(200, seed=1)
    model = TabGrowClassifier(mode=GLOBAL).fit(X[:300], y[:300])
    assert isinstance(model.ensemble_.members[-1], ParityMember)
    assert model.score(X_test, y_test) == 1

    model.save(buffer := io.BytesIO())
    loaded = load(io.BytesIO(buffer.getvalue()))
    assert_allclose(loaded.predict_proba(X_test), model.predict_proba(X_test), atol=1e-9)
    updated = loaded.update(X[300:], y[300:])
    assert updated.ensemble_.members[-1].logits.exp().sum() == pytest.approx(320 + 4)
    assert model.influential_rows(X[:3], 1).positions.ravel().tolist() == [0, 1, 2]
    explanation = model.explain(X_test[1:3])
    reconstructed = explanation.baseline + explanation.contributions.sum(1)
    assert_allclose(reconstructed, model.predict_proba(X_test[1:3]), atol=1e-6)


@pytest.mark.usefixtures("parity_candidate")
def test_candidate_that_raises_validation_loss_is_pruned(monkeypatch):
    X, _ = make_parity_table(300, seed=0)
    overconfident = ParityMember(torch.tensor([[9.0, 0], [0, 9]]).double())
    monkeypatch.setattr(ParityCandidate, "fit_members", lambda self, state: [overconfident])
    model = TabGrowClassifier(mode=GLOBAL).fit(X, X[:, :3].sum(1) + np.sin(np.arange(300)) > 1.5)
    assert {type(member) for member in model.ensemble_.members} == {ContextMember}


def test_small_multiclass_table_gets_one_vs_rest_member(rng):
    x = rng.normal(size=(1400, 6))
    products = x[:, ::2] * x[:, 1::2]
    y = (3 * products + rng.gumbel(size=products.shape)).argmax(1)
    model = TabGrowClassifier(mode="best").fit(x[:400], y[:400])
    assert model.ensemble_.members[3].view_index == ONE_VS_REST_VIEW
    context_weights = np.array(model.ensemble_.weights[:4])
    assert context_weights / context_weights.sum() == pytest.approx([0.2, 0.2, 0.2, 0.4])
    assert log_loss(y[400:], model.predict_proba(x[400:])) < 0.8
    assert model.influential_rows(x[:3], 1).positions.ravel().tolist() == [0, 1, 2]


def test_routed_rows_limits_number_of_routings(customers):
    recipe = Recipe(whole_rows=100, context_rows=120, rounds=2, routings=3)
    member_counts = [
        len(TabGrowClassifier(mode=mode).fit(*customers).ensemble_.members)
        for mode in (replace(recipe, routed_rows=400), replace(recipe, routed_rows=800))
    ]
    assert member_counts == [1, 3]  # two routings also bring the sample context
