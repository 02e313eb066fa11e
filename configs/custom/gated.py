from torch import Tensor, nn


class Gated(nn.Module):
    """One hidden layer, each of whose units is multiplied by a gate."""

    def __init__(self, n_in: int, n_out: int, width: int = 32) -> None:
        super().__init__()
        self.hidden = nn.Linear(n_in, 2 * width)
        self.out = nn.Linear(width, n_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(nn.functional.glu(self.hidden(x)))
