import pytest

from fa_torch.config import text
from fa_torch.config.study import read_study
from fa_torch.errors import UserError


def test_a_no_break_space_is_named_with_its_line():
    with pytest.raises(UserError, match="Line 2 has a no-break"):
        text.parse("seed: 1\ntask:\xa0regression\ndata: {name: lecture}\n")


def test_a_number_in_quotes_is_told_to_lose_them():
    with pytest.raises(UserError, match="seeds: '3' should be a whole number, without quotes"):
        read_study({"task": "regression", "data": {"name": "lecture"}, "seeds": "3"})
