from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fa_torch.config.td import FeaturesConfig
from fa_torch.features.bases import chosen_name, make_basis
from fa_torch.features.maps import dense_features, features
from fa_torch.features.space import StateVariable

BOX = [StateVariable("a", -1, 3), StateVariable("b", 0, 0.5), StateVariable("c", 10, 11)]
UNIT = np.random.default_rng(0).random((40, 3))
STATES = np.array([-1, 0, 10]) + UNIT * [4, 0.5, 1]


def phi(space=BOX, states=STATES, **keys):
    return dense_features(make_basis(FeaturesConfig(**keys), space), np.array(states))


def assert_same_columns(found, expected):
    expected = np.transpose(expected)
    assert_allclose(found[:, np.argsort(found[0])], expected[:, np.argsort(expected[0])], atol=1e-12)


@pytest.mark.parametrize("cross", [True, False])
def test_fourier_features_are_cosines_of_whole_frequencies(cross):
    frequencies = [c for c in product(range(5), repeat=3) if cross or np.count_nonzero(c) < 2]
    assert_same_columns(phi(name="fourier", order=4, cross=cross), [np.cos(np.pi * UNIT @ c) for c in frequencies])


def test_radial_features_are_gaussians_on_a_grid():
    gaps = [np.square(UNIT - center).sum(axis=1) for center in product([0, 0.5, 1], repeat=3)]
    assert_same_columns(phi(name="rbf", centers=3, width=0.8), np.exp(-np.array(gaps) / (2 * 0.4**2)))


def test_polynomial_features_are_all_products_of_the_centred_inputs():
    powers = [p for p in product(range(4), repeat=3) if sum(p) <= 3]
    assert_same_columns(phi(name="polynomial", degree=3), [np.prod((2 * UNIT - 1) ** p, axis=1) for p in powers])


def test_raw_features_spell_out_categories_and_end_in_a_constant():
    space = [StateVariable("a", 0, 4), StateVariable("kind", 5, 7, whole=True, nominal=True), StateVariable("free")]
    assert phi(space, [[3, 6, -9]], name="raw").tolist() == [[3, 0, 1, 0, -9, 1]]
    assert phi(space, [[3, 7, -9]], name="raw", scale=True).tolist() == [[0.5, 0, 0, 1, -9, 1]]


def test_a_table_has_one_feature_for_each_state():
    space = [StateVariable("a", -3, 45, whole=True), StateVariable("b", 1, 7, whole=True)]
    table = phi(space, list(product(range(-3, 46), range(1, 8))), name="tabular")
    assert np.array_equal(table.T @ table, np.eye(49 * 7))


def test_groups_are_equal():
    groups = phi([StateVariable("s", 1, 1000, whole=True)], np.arange(1, 1001)[:, None], name="aggregate", groups=10)
    assert groups.argmax(axis=1).tolist() == [state // 100 for state in range(1000)]


def test_tilings_are_offset_by_the_odd_numbers():
    active = features(make_basis(FeaturesConfig(name="tiles", tilings=8, tiles=4), BOX), STATES)
    for tiling in range(8):
        cells = np.floor(4 * UNIT + tiling * np.array([1, 3, 5]) / 8 % 1)
        assert active[:, tiling].tolist() == (125 * tiling + cells @ [1, 5, 25]).tolist()


def test_states_beyond_the_bounds_share_the_tiles_at_the_edge():
    basis = make_basis(FeaturesConfig(name="tiles"), BOX[:1])
    low, under, nothing, high, over = features(basis, np.array([[-1], [-1e300], [np.nan], [3], [np.inf]])).tolist()
    assert low == under == nothing and high == over and max(high) == basis.size - 1


@pytest.mark.parametrize(
    ("space", "name"),
    [
        (BOX, "tiles"),
        (BOX * 2, "raw"),
        ([StateVariable("a")], "raw"),
        ([StateVariable("a", 0, 9, whole=True)] * 2, "tabular"),
    ],
)
def test_auto_suits_the_space(space, name):
    assert chosen_name(FeaturesConfig(), space) == name
