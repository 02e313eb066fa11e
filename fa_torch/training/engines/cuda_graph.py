"""Replay a step as a CUDA graph, after checking it once against the eager step."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[], None]


def capture(step: Step, device: torch.device) -> Step:
    """Record the step's kernels. Off a GPU there is nothing to record."""
    if device.type != "cuda":
        return step
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries allocate their workspaces on first use, outside the graph.
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            step()
    return graph.replay


def checked_replay(step: Step, changed: Sequence[Tensor]) -> Step:
    """A fast equivalent of a step that reads fixed buffers and writes only to `changed`.

    The tensors are left as they were found.
    """
    before = [tensor.clone() for tensor in changed]

    def rewind() -> None:
        for tensor, saved in zip(changed, before, strict=True):
            tensor.copy_(saved)

    step()
    expected = [tensor.clone() for tensor in changed]
    replay = capture(step, changed[0].device)
    rewind()
    replay()
    agrees = all(
        torch.allclose(found, wanted, rtol=1e-4, atol=1e-7, equal_nan=True)
        for found, wanted in zip(changed, expected, strict=True)
    )
    rewind()
    if not agrees:
        warnings.warn("A CUDA graph differed from the eager step, so steps will run eagerly.", stacklevel=2)
    return replay if agrees else step
