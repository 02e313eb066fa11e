import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa_torch.data.splits import EVERY_ROW, NON_TEST, Splits, Strata

cases = st.integers(40, 300), st.integers(2, 6), st.sampled_from([0, 0.2, 0.35]), st.integers(0, 1000)


@given(*cases)
def test_folds_partition_the_non_test_rows_evenly_by_class(n_rows, folds, fraction, seed):
    labels = np.random.default_rng(seed).choice(3, n_rows, p=[0.7, 0.2, 0.1])
    splits = Splits.make(Strata(n_rows, labels), folds, fraction, seed)
    valid = [splits.valid(fold) for fold in range(folds)]
    assert sorted(np.concatenate([*valid, splits.test])) == list(splits.train(EVERY_ROW)) == list(range(n_rows))
    assert all(sorted([*splits.train(f), *valid[f]]) == list(splits.train(NON_TEST)) for f in range(folds))
    assert np.ptp([np.bincount(labels[rows], minlength=3) for rows in valid], axis=0).max() <= 1
    assert np.bincount(labels[splits.test], minlength=3) == pytest.approx(
        fraction * np.bincount(labels, minlength=3), abs=1
    )


@given(*cases)
def test_no_group_is_divided_by_folds_the_test_or_patience(n_rows, folds, fraction, seed):
    rng = np.random.default_rng(seed)
    strata = Strata(n_rows, rng.integers(2, size=n_rows), groups=rng.permutation(n_rows) % 20)
    splits = Splits.make(strata, folds, fraction, seed)
    assert len(set(zip(strata.groups, splits.part, strict=True))) == 20 and splits.n_folds == folds
    watched = strata.hold_out(rows := splits.train(0), 0.1, seed, "patience", "key")
    assert watched.any() and not set(strata.groups[rows[watched]]) & set(strata.groups[rows[~watched]])


@given(*cases)
def test_time_ordered_splits_never_train_on_the_future(n_rows, folds, fraction, seed):
    times = np.random.default_rng(seed).permutation(n_rows) // 3
    splits = Splits.make(strata := Strata(n_rows, times=times), folds, fraction, seed)
    for fold in range(folds):
        assert times[splits.train(fold)].max() < times[splits.valid(fold)].min()
    assert not fraction or times[splits.train(NON_TEST)].max() < times[splits.test].min()
    watched = strata.hold_out(rows := splits.train(folds - 1), 0.1, seed, "patience", "key")
    assert times[rows[~watched]].max() < times[rows[watched]].min()


def test_more_folds_than_groups_is_refused():
    with pytest.raises(ValueError, match="at least 5 groups, and there are 3"):
        Splits.make(Strata(30, groups=np.arange(30) % 3), 5, 0, 0)


@given(*cases, st.sampled_from([1, 10, 1000]))
def test_with_groups_and_times_every_split_scores_later_rows_of_other_groups(n_groups, folds, fraction, seed, span):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(n_groups), 8)
    times = rng.integers(100, size=n_groups)[groups] + rng.integers(span, size=len(groups))
    omitted = rng.random(len(groups)) < 0.05
    splits = Splits.make(strata := Strata(len(groups), None, groups, times, omitted), folds, fraction, seed)
    pairs = [(splits.train(fold), splits.valid(fold)) for fold in range(folds)]
    pairs += [(splits.train(NON_TEST), splits.test)] * bool(fraction)
    for trained, scored in [*pairs, strata.divide(splits.train(folds - 1), 0.1, seed, "patience", "key")]:
        assert times[trained].max() < times[scored].min() and not set(groups[trained]) & set(groups[scored])
        assert not omitted[trained].any() and not omitted[scored].any()
    assert len(splits.train(EVERY_ROW)) == len(groups)
    assert span > 1 or len(splits.train(NON_TEST)) + len(splits.test) == (~omitted).sum()
