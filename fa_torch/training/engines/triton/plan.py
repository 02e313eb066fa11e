"""All that the kernel is compiled for: the layers, their tiles, the loss, the optimiser and the precision."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from fa_torch.training import losses
from fa_torch.training.engines.base import Workload

ROWS = 32  # Rows that pass through the network together.
LOSSES: dict[object, str] = {
    losses.squared: "squared",
    losses.huber: "huber",
    losses.logistic: "logistic",
    losses.cross_entropy: "softmax",
}


def _tile(width: int, least: int, most: int) -> int:
    """A power of two that covers a width, within these bounds."""
    return min(max(1 << (width - 1).bit_length(), least), most)


@dataclass(frozen=True)
class Layer:
    n_in: int
    n_out: int
    relu: bool
    weight_at: int  # Places in a member's weights. bias_at is -1 for no bias.
    bias_at: int
    input_at: int  # Places in a member's activations. input_at is -1 for the rows of the table.
    output_at: int
    in_tile: int
    out_tile: int
    loss_tile: int


@dataclass(frozen=True)
class Plan:
    layers: tuple[Layer, ...]
    n_layers: int
    size: int  # Of a member's weights, and
    activations: int  # of its activations.
    update_tile: int  # Parameters that the optimiser updates together.
    loss: str
    chosen_output: bool
    adam: bool
    precision: str  # As `tl.dot` names it.

    def layer(self, index: int) -> Layer:
        return self.layers[index]

    @classmethod
    def of(cls, work: Workload) -> Self:
        assert work.network is not None and isinstance(work.loss, losses.RowLoss)
        starts, input_at, output_at = (block.start for block in work.layout.blocks), -1, 0
        layers: list[Layer] = []
        widest, update_tile = (32, 256) if work.precision == "float64" else (64, 1024)  # As the registers allow.
        for n_in, n_out in pairwise(work.network.sizes):
            places = next(starts), next(starts) if work.network.bias else -1, input_at, output_at
            tiles = _tile(n_in, 16, widest), _tile(n_out, 16, widest), _tile(n_out, 1, 16)
            layers.append(Layer(n_in, n_out, len(layers) < len(work.network.sizes) - 2, *places, *tiles))
            input_at, output_at = output_at, output_at + ROWS * n_out
        loss = LOSSES[work.loss.function]
        return cls(
            tuple(layers),
            len(layers),
            work.layout.size,
            output_at,
            update_tile,
            "logistic" if loss == "softmax" and work.network.sizes[-1] == 1 else loss,
            work.loss.chosen_output,
            work.optimizer.method == "adam",
            "tf32" if work.precision == "tf32" else "ieee",
        )
