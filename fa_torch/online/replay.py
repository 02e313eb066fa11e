"""A replay buffer for each member of a stack. Kernels use `claim` and `draw` on its arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.jit.decorators import jit_internal, jit_kernel
from fa_torch.jit.streams import below, stream_keys

Fields = Mapping[str, tuple[tuple[int, ...], DTypeLike]]  # By name: the shape of one step's value, and its type.


@jit_internal
def next_row(added: Array, member: int, capacity: int) -> int:
    """The row that a member's next step goes to, which is its oldest once the buffer is full."""
    added[member] += 1
    return int((added[member] - 1) % capacity)


@jit_internal
def draw(added: Array, streams: Array, member: int, capacity: int, rows: Array) -> None:
    """Fill rows, (B,), from the member's own stream, with replacement. They are -1 while it holds nothing."""
    held = min(added[member], capacity)
    for i in range(len(rows)):
        rows[i] = below(streams, member, held) if held > 0 else -1


@jit_kernel
def _claim_all(added: Array, capacity: int, members: Array, rows: Array) -> None:
    for i in range(len(members)):
        rows[i] = next_row(added, members[i], capacity)


@jit_kernel
def _draw_all(added: Array, streams: Array, capacity: int, members: Array, rows: Array) -> None:
    for m in members:
        draw(added, streams, m, capacity, rows[m])


def replay_bytes(capacity: int, fields: Fields) -> int:
    """The memory of one member's full buffer."""
    return capacity * sum(int(np.prod(shape)) * np.dtype(kind).itemsize for shape, kind in fields.values())


class Replay:
    """Each member's latest steps. `replay[name]` is (M, capacity, ...), and stays at one address."""

    def __init__(self, seeds: Sequence[int], capacity: int, fields: Fields) -> None:
        self.capacity = capacity
        self.added = np.zeros(len(seeds), dtype=np.int64)  # Steps ever added, for each member.
        self.streams = stream_keys(seeds, "replay")
        self._everyone = np.arange(len(seeds))
        self._fields = {name: np.zeros((len(seeds), capacity, *shape), kind) for name, (shape, kind) in fields.items()}

    def __getitem__(self, name: str) -> Array:
        return self._fields[name]

    def add(self, values: Mapping[str, Array], members: Array | None = None) -> Array:
        """One step of each member, or of the listed ones, with a value of each along axis 0. Returns their rows."""
        members = self._everyone if members is None else members
        rows = np.empty(len(members), dtype=np.int64)
        _claim_all(self.added, self.capacity, members, rows)
        for name, field in self._fields.items():
            field[members, rows] = values[name]
        return rows

    def sample(self, count: int, members: Array | None = None) -> Array:
        """(M, count) int32 rows. A member that is not listed gets -1, and its stream stays where it is."""
        rows = np.full((len(self.added), count), -1, dtype=np.int32)
        _draw_all(self.added, self.streams, self.capacity, self._everyone if members is None else members, rows)
        return rows

    def take(self, name: str, rows: Array) -> Array:
        """A field at each member's own rows. (M, B) -> (M, B, ...)."""
        taken: Array = self._fields[name][self._everyone[:, None], rows]
        return taken

    def state(self) -> State:
        held = min(int(self.added.max()), self.capacity)
        filled = {name: field[:, :held] for name, field in self._fields.items()}
        return {"added": self.added, "streams": self.streams} | nest("fields", filled)

    def restore(self, state: State) -> None:
        self.added[:], self.streams[:] = state["added"], state["streams"]
        for name, filled in unnest("fields", state).items():
            self._fields[name][:, : filled.shape[1]] = filled
