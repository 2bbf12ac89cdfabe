import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.stats import rankdata

from tabgrow.utils.arrays import compute_ranks


@given(st.lists(st.integers(-3, 3) | st.floats(allow_nan=False), min_size=1))
def test_compute_ranks_matches_scipy(values):
    values = np.array(values, float)
    assert_array_equal(compute_ranks(values), rankdata(values))
