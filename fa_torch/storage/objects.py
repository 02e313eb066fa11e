"""Nested tensors, numbers and text, such as an optimiser's state, in torch's format. Reading them runs no code."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def save(values: Any, to: Path | BinaryIO) -> None:
    # torch will not read NumPy's scalars back, and a schedule that uses NumPy leaves them in the optimiser.
    torch.save(tree_map_only(np.generic, lambda number: number.item(), values), to)


def load(source: Path | BinaryIO) -> Any:
    return torch.load(source, map_location="cpu", weights_only=True)


def to_bytes(values: Any) -> Tensor:
    save(values, buffer := io.BytesIO())
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def from_bytes(content: Tensor) -> Any:
    return load(io.BytesIO(content.cpu().numpy().tobytes()))
