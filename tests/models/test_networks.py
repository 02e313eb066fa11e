import pytest
import torch

from fa_torch import MLP, Linear, Polynomial


@pytest.mark.parametrize(
    ("options", "terms"),
    [({}, [2, 3, 4, 6, 9]), ({"cross": False}, [2, 3, 4, 9]), ({"terms": ["x0^2*x1", "x1"]}, [3, 12])],
)
def test_polynomial_terms_at_two_and_three(options, terms):
    assert Polynomial(2, 2, **options).features(torch.tensor([[2.0, 3.0]])).tolist() == [terms]


def test_too_many_terms_are_refused_before_any_is_made():
    with pytest.raises(ValueError, match="terms; the limits are 100,000"):
        Polynomial(1000, 10)


@pytest.mark.parametrize("make", [lambda: Linear(3, 2), lambda: Polynomial(3, 2, 2), lambda: MLP(3, [16, 8], 2)])
def test_a_model_learns_in_a_plain_pytorch_loop(make):
    torch.manual_seed(0)
    model, x = make(), torch.randn(64, 3)
    y, optimiser = x[:, :2] - x[:, 2:], torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(300):
        optimiser.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        optimiser.step()
    assert loss < 0.02 and model(x[None]).shape == (1, 64, 2)
