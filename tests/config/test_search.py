import pytest

from fa_torch.config.study import read_study
from fa_torch.errors import UserError

BASE = {"task": "regression", "data": {"path": "a.csv", "target": "y"}, "model": {"name": "mlp"}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"search": {"samples": 0}}, "search.samples: 0 should be greater"),
        ({"search": {"halving": 1}}, "search.halving: 1 should be greater"),
        ({"search": {"halving": True}}, "search.halving: True should be a whole number"),
        ({"search": {"minutes": 0}}, "search.minutes: 0 should be greater"),
        ({"search": {"sample": 3}}, "Did you mean search.samples"),
        ({"sweep": {"search.halving": [2, 3]}}, "search.halving cannot be swept"),
    ],
)
def test_a_faulty_search_is_refused_with_its_cause(given, message):
    with pytest.raises(UserError, match=message):
        read_study(BASE | given)
