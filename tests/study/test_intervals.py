import numpy as np
import pytest
from scipy import stats

from fa_torch.study.intervals import paired_difference


def test_a_paired_interval_is_students_without_the_pairs_that_lack_a_score():
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    a[2], b[5] = np.nan, np.nan
    mean, margin = paired_difference(a, b)
    expected = stats.ttest_rel(a, b, nan_policy="omit").confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(expected))


def test_five_overlapping_folds_widen_the_interval_by_half():
    mean, margin = paired_difference(np.array([1.0, 2, 3, 4, 5]), np.zeros(5), overlap=1 / 4)
    assert (mean, margin) == pytest.approx((3, 2.776445 * np.sqrt(2.5 / 5) * 1.5))


def test_one_pair_gives_no_interval():
    assert np.isnan(paired_difference(np.ones((3, 1)), np.zeros(1), n_candidates=3)[1]).all()


def test_intervals_of_equal_settings_on_correlated_folds_cover_zero_95_times_in_100():
    rng = np.random.default_rng(0)
    scores = np.sqrt(0.2) * rng.normal(size=(2, 8000, 1)) + np.sqrt(0.8) * rng.normal(size=(2, 8000, 5))
    corrected, plain = (paired_difference(*scores, overlap) for overlap in (1 / 4, 0))
    assert np.mean(np.abs(corrected[0]) <= corrected[1]) == pytest.approx(0.95, abs=0.01)
    assert np.mean(np.abs(plain[0]) <= plain[1]) < 0.9


@pytest.mark.parametrize(("n_settings", "n_seeds"), [(2, 3), (3, 2), (8, 5), (81, 30)])
def test_intervals_from_the_winner_of_equal_settings_cover_zero_95_times_in_100(n_settings, n_seeds):
    scores = np.random.default_rng(0).normal(size=(3000, n_settings, n_seeds))
    order = scores.mean(axis=2).argsort(axis=1)
    ranked = np.take_along_axis(scores, order[:, :, None], axis=1)
    mean, margin = paired_difference(ranked[:, 1:], ranked[:, :1], n_candidates=n_settings)
    assert np.mean(mean <= margin) == pytest.approx(0.95, abs=0.012)


def test_the_constant_for_the_best_of_many_is_dunnetts():
    samples = np.array([-1.0, 1] * 5)  # Nine degrees of freedom, and a standard error of 1/3.
    critical = 3 * paired_difference(samples, np.zeros(10), n_candidates=6)[1]
    others = stats.multivariate_t(shape=(1 + np.eye(5)) / 2, df=9, seed=0)
    assert others.cdf(np.full(5, critical)) == pytest.approx(1 - 0.05 * 5 / 6, abs=1e-3)
