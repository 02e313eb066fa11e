"""Replay steps as CUDA graphs, each of which is checked once against the eager step."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

MOST_GRAPHS = 32  # Steps of further shapes run eagerly.
_TOLERANCE = 1e-3  # Relative to a step's change in a member. GPU sums have no fixed order.


class CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # The memory that it reads.


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """A step that waits for the host cannot be captured, and a capture that fails spoils CUDA's random generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch's "prototype" warning.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _agrees(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    """For each member whose values are finite."""
    error, change = ((values - expected).reshape(len(values), -1) for values in (found, before))
    error = error.masked_fill((found == expected).reshape(error.shape), 0).abs().sum(dim=1)
    change = change.nan_to_num(0, torch.inf, torch.inf).abs().sum(dim=1)
    diverged = expected.isnan().reshape(len(error), -1).any(dim=1)
    return bool(((error <= _TOLERANCE * change) | change.isinf() | diverged).all())


class StepGraphs:
    """One graph for each shape of a step's inputs. On a CPU, or once a capture has failed, steps run eagerly."""

    def __init__(self, changed: Sequence[Tensor]) -> None:
        """changed: all that a step writes and that outlasts it, with the members along axis 0."""
        self._changed, self._device = changed, changed[0].device
        self._captured: dict[Hashable, CapturedStep] = {}
        self.enabled = self._device.type != "cpu"

    def disable(self) -> None:
        self.enabled = False

    def run(self, step: Callable[..., None], *inputs: Tensor, kind: Hashable = None) -> None:
        """step(*inputs). Only the values of tensors may differ between steps of one kind and the same shapes."""
        if self.enabled:
            key = kind, *((values.shape, values.dtype) for values in inputs)
            if key not in self._captured and len(self._captured) < MOST_GRAPHS:
                self._add(key, step, [values.clone(memory_format=torch.contiguous_format) for values in inputs])
            if captured := self._captured.get(key):
                for kept, values in zip(captured.inputs, inputs, strict=True):
                    kept.copy_(values)
                return captured.graph.replay()
        return step(*inputs)

    def _add(self, key: Hashable, step: Callable[..., None], inputs: list[Tensor]) -> None:
        try:
            with torch.cuda.device(self._device):
                self._captured[key] = CapturedStep(self._checked_capture(partial(step, *inputs)), inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.disable()
            warnings.warn(f"Steps run eagerly, not as a CUDA graph: {str(error).splitlines()[0]}", stacklevel=1)

    def _checked_capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """It leaves the tensors as it found them."""
        before = [values.clone() for values in self._changed]

        def restore() -> None:
            for values, saved in zip(self._changed, before, strict=True):
                values.copy_(saved)

        try:
            step()
            expected = [values.clone() for values in self._changed]
            graph = self._capture(step)
            restore()
            graph.replay()
            if not all(map(_agrees, self._changed, expected, before)):
                raise RuntimeError("the graph differed from the eager step")
            return graph
        finally:
            restore()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # No graph leaves a result in its own memory, so all can share the first one's.
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()  # Libraries allocate a workspace at a stream's first use, which must be outside the graph.
                with _waiting_forbidden():
                    step()
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        return graph
