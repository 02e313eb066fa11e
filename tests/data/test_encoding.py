import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from fa_torch.data.encoding import Encoder, input_names
from fa_torch.data.tables import read_table


def columns(**cells):
    return read_table(pd.DataFrame(cells)).columns(list(cells))


def test_imputing_scaling_and_levels_come_from_the_training_rows_alone():
    table = columns(x=[1.0, np.nan, 5.0, 3.0, 1000.0, np.nan], same=[2.0] * 4 + [9.0] * 2, kind=[*"abab", "c", "a"])
    encoded = Encoder.fit(table, np.arange(4)).transform(table)
    assert encoded[:, 0] * 2**0.5 == pytest.approx([-2, 0, 2, 0, 997, 0])
    assert encoded[:, 1:].tolist() == [[0, 1, 0], [0, 0, 1], [0, 1, 0], [0, 0, 1], [0, 0.5, 0.5], [0, 1, 0]]


def test_rare_and_unseen_levels_are_pooled():
    table = columns(kind=["a"] * 300 + [None] * 100 + ["b", "c"])
    encoder = Encoder.fit(table, np.arange(402))
    assert input_names(table, encoder.levels) == ["kind=(missing)", "kind=a", "kind=(other)"]
    assert encoder.transform(columns(kind=["z", "a", None])).tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_the_quantile_transform_gives_normal_scores():
    table = columns(x=np.exp(np.linspace(0, 9, 400)))
    encoded = Encoder.fit(table, np.arange(400), quantile=True).transform(table)
    assert encoded[:, 0] == pytest.approx(norm.ppf((np.arange(400) + 0.5) / 400), abs=0.01)
