"""Linear, polynomial and ReLU-network approximators. Each maps (..., n_in) to (..., n_out)."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
from torch import Tensor, nn

from fa_torch import limits
from fa_torch.errors import UserError
from fa_torch.features.polynomial import Term, all_terms, factors, parse_terms


def _require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{name} should be a whole number of at least {least}, not {value!r}.")


def check_sizes(sizes: Sequence[int]) -> None:
    """Refuse a network that is too large, before any of it is allocated."""
    count = sum((n_in + 1) * n_out for n_in, n_out in pairwise(sizes))
    if count > limits.PARAMETERS:
        raise UserError(
            f"model.hidden: {list(sizes[1:-1])} gives {count:,} weights; the limit is "
            f"{limits.PARAMETERS:,}. Use narrower layers."
        )


class Linear(nn.Linear):
    """w·x + b. It starts at zero, from where gradient descent finds the solution of least norm."""

    def __init__(self, n_in: int, n_out: int = 1, *, intercept: bool = True) -> None:
        _require_count("n_in", n_in, 0)
        _require_count("n_out", n_out)
        super().__init__(n_in, n_out, bias=intercept)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


def expand(x: Tensor, table: Tensor) -> Tensor:
    """The value of each term. x: (..., D), and table: (T, degree) as `factors` makes it. Returns (..., T)."""
    padded = nn.functional.pad(x, (0, 1), value=1.0).movedim(-1, 0).contiguous()  # Whole rows copy fastest.
    terms = padded.index_select(0, table[:, 0])
    for column in range(1, table.shape[1]):
        terms = terms * padded.index_select(0, table[:, column])
    return terms.movedim(0, -1)


class Polynomial(nn.Module):
    """A linear model on products of the inputs.

    By default it has every term up to `degree`. `cross=False` keeps powers only, and `terms` chooses them,
    spelled over the inputs x0, x1, ...: ["x0", "x0^2", "x0*x1"].
    """

    table: Tensor

    def __init__(
        self,
        n_in: int,
        degree: int,
        n_out: int = 1,
        *,
        cross: bool = True,
        terms: Sequence[str] | Sequence[Term] | None = None,
        intercept: bool = True,
    ) -> None:
        super().__init__()
        _require_count("n_in", n_in)
        _require_count("degree", degree, 0)
        if terms is None:
            self.terms = all_terms(n_in, degree, cross, key="degree")
        elif all(isinstance(term, str) for term in terms):
            self.terms = parse_terms([str(term) for term in terms], [f"x{i}" for i in range(n_in)])
        else:
            self.terms = [tuple(map(int, term)) for term in terms]
        self.n_in = n_in
        self.register_buffer("table", torch.from_numpy(factors(self.terms, n_in)), persistent=False)
        self.linear = Linear(len(self.terms), n_out, intercept=intercept)

    def features(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.n_in:
            raise UserError(f"This polynomial takes {self.n_in} inputs, but x has {x.shape[-1]}.")
        return expand(x, self.table)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.linear(self.features(x))
        return output


class MLP(nn.Sequential):
    """Linear layers with a ReLU between each pair."""

    def __init__(self, n_in: int, hidden: int | Sequence[int], n_out: int = 1) -> None:
        sizes = [n_in, *(hidden if isinstance(hidden, Sequence) else [hidden]), n_out]
        for size in sizes:
            _require_count("Each layer's width", size)
        check_sizes(sizes)
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*layers[:-1])

    def __getitem__(self, place: int | slice) -> nn.Module:
        layers = list(self)
        return nn.Sequential(*layers[place]) if isinstance(place, slice) else layers[place]
