import numpy as np

from fa_torch.data.copies import copies_among


def test_oversampled_rows_of_coarse_measurements_are_copies():
    rows = np.random.default_rng(0).normal(size=(500, 3)).round(1)
    source = np.concatenate([np.arange(500), np.repeat(np.arange(30), 12)])
    copies = copies_among(list(rows[source].T))
    assert (copies[500:] == source[500:]).mean() > 0.85


def test_the_commonest_rows_of_sparse_flags_are_no_copies():
    flags = np.random.default_rng(0).random((25, 4000)) < 0.05
    assert copies_among(list(flags.astype(float))) is None
