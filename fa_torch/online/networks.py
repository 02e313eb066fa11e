"""An engine as agents use it: their states and transitions are NumPy arrays on the host."""

import numpy as np
import torch

from fa_torch.arrays import Array, State
from fa_torch.training.engines.base import Tables, Workload
from fa_torch.training.engines.numba.engine import NumbaEngine
from fa_torch.training.engines.numba.members import CompiledNetworks
from fa_torch.training.engines.select import make_engine

_STORED_TOGETHER = {"store": ("weights", "first_moment", "second_moment"), "totals": ("loss_sum", "row_count")}


class AgentNetworks:
    """One network for each member. Each call gives every member its own rows, (M, B, D)."""

    def __init__(self, work: Workload, engine: str = "auto") -> None:
        self.engine = make_engine(work, engine)
        self.weights, self.device = self.engine.get_weights(), work.device  # (M, P), which may be changed in place.
        self.real = np.float64 if self.engine.dtype == torch.float64 else np.float32
        self._source = torch.arange(len(work), device=work.device)
        self._in_order: dict[int, Array] = {}

    @property
    def can_be_compiled(self) -> bool:
        return isinstance(self.engine, NumbaEngine)

    def compiled(self) -> CompiledNetworks:
        """For the calling thread's own compiled loop."""
        assert isinstance(self.engine, NumbaEngine)
        return CompiledNetworks.of(self.engine)

    def _send(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _all_rows(self, count: int) -> Array:
        """(M, 1, count)."""
        if count not in self._in_order:
            self._in_order = self._in_order if len(self._in_order) < 8 else {}
            self._in_order[count] = np.tile(np.arange(count, dtype=np.int32), (len(self._source), 1, 1))
        return self._in_order[count]

    def outputs(self, x: Array) -> Array:
        """(M, B, D) -> (M, B, K)."""
        x, rows = np.require(x, self.real, ["C", "W"]), self._all_rows(x.shape[1])
        if isinstance(self.engine, NumbaEngine):
            return self.engine.predict_on_host(x, rows)
        tables = Tables(inputs := self._send(x), inputs, self._source)
        return self.engine.predict(tables, self._send(rows[:, 0])).cpu().numpy()

    def outputs_on_shared_rows(self, x: Array, members: Array) -> Array:
        """Of the listed members. (N, D) -> (m, N, K)."""
        inputs, rows = self._send(x[None].astype(self.real)), np.full((len(self._source), len(x)), -1, np.int32)
        rows[members] = np.arange(len(x))
        outputs = self.engine.predict(Tables(inputs, inputs, 0 * self._source), self._send(rows))
        found: Array = outputs.cpu().numpy()[members]
        return found

    def step(self, x: Array, y: Array, lr: Array, rows: Array | None = None) -> None:
        """y: (M, B, K) and lr: (M, 1). rows: (M, 1, B) as engines take them, if some members are to skip this step."""
        x, y = np.ascontiguousarray(x, self.real), np.ascontiguousarray(y, self.real)
        rows = self._all_rows(x.shape[1]) if rows is None else rows
        if isinstance(self.engine, NumbaEngine):
            return self.engine.step_on_host(x, y, rows, lr)
        return self.engine.train(Tables(self._send(x), self._send(y), self._source), self._send(rows), self._send(lr))

    def state(self) -> State:
        """`store` is the weights and both moments, (3, M, P), and `totals` the summed loss and its rows, (M, 2)."""
        named = {name: values.cpu().numpy() for name, values in self.engine.state_dict().items()}
        store, totals = (np.array([named[name] for name in names]) for names in _STORED_TOGETHER.values())
        return {"store": store, "steps": named["steps"], "totals": totals.T}

    def restore(self, state: State) -> None:
        named = dict(zip(_STORED_TOGETHER["store"], state["store"], strict=True)) | {"steps": state["steps"]}
        named |= dict(zip(_STORED_TOGETHER["totals"], state["totals"].T, strict=True))
        self.engine.load_state_dict({name: torch.tensor(values) for name, values in named.items()})
