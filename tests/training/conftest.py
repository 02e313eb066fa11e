import os
from itertools import groupby

import numpy as np
import pytest
import torch

GUARD = 64  # Elements on each side of a buffer.


class WatchedKernel:
    """Launches the Triton kernel on copies of its tensors that have guard values around them.

    In the interpreter it also follows every address: none lies outside a tensor, none that is stored to is used
    again before a barrier, and none that a program stores to is used by another program.
    """

    def __init__(self, kernel, monkeypatch):
        self.kernel, self.launches, self.bytes_moved = kernel, 0, 0
        self._accesses, self._barriers = [], 0  # Each is (program, barriers so far, is a store, addresses).
        if os.environ.get("TRITON_INTERPRET") == "1":
            from triton.runtime.interpreter import interpreter_builder

            self._watch(interpreter_builder, monkeypatch)

    def _watch(self, builder, monkeypatch):
        load, store = builder.create_masked_load, builder.create_masked_store

        def note(pointers, mask, is_store):
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
            inside = (self._bounds[:, :1] <= addresses) & (addresses < self._bounds[:, 1:])
            assert inside.any(axis=0).all(), "an address lies outside every tensor"
            self.bytes_moved += len(addresses) * pointers.get_element_ty().primitive_bitwidth // 8
            self._accesses.append((builder.grid_idx[0], self._barriers, is_store, addresses))

        def barrier():
            self._barriers += 1

        monkeypatch.setattr(builder, "create_barrier", barrier)
        monkeypatch.setattr(builder, "create_masked_load", lambda p, m, *a: note(p, m, False) or load(p, m, *a))
        monkeypatch.setattr(builder, "create_masked_store", lambda p, v, m, *a: note(p, m, True) or store(p, v, m, *a))

    def _check_races(self):
        def split(accesses):
            accesses, nothing = list(accesses), np.empty(0, np.uint64)
            return [np.concatenate([nothing, *(a[3] for a in accesses if a[2] == kind)]) for kind in (False, True)]

        for _, between_barriers in groupby(self._accesses, lambda access: access[:2]):
            loaded, stored = split(between_barriers)
            assert len(np.unique(stored)) == len(stored) and not np.isin(stored, loaded).any(), "a barrier is missing"
        programs = [split(own) for _, own in groupby(self._accesses, lambda access: access[0])]
        for _, stored in programs:
            assert sum(np.isin(np.concatenate(used), stored).any() for used in programs) == 1, "programs share memory"

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            guarded = {at: self._guarded(own) for at, own in enumerate(arguments) if isinstance(own, torch.Tensor)}
            copies = {at: whole[GUARD:-GUARD] for at, whole in guarded.items()}
            self._bounds = np.array([(c.data_ptr(), c.data_ptr() + c.nbytes) for c in copies.values()], np.uint64)
            self._accesses.clear()
            self.launches += 1
            self.kernel[grid](*(copies.get(at, own) for at, own in enumerate(arguments)), **options)
            self._check_races()
            for at, whole in guarded.items():
                torch.testing.assert_close(whole, self._guarded(copies[at]), rtol=0, atol=0, equal_nan=True)
                arguments[at].view(-1).copy_(copies[at])

        return launch

    @staticmethod
    def _guarded(tensor):
        guard = tensor.new_full((GUARD,), torch.nan if tensor.is_floating_point() else 10**9)
        return torch.cat([guard, tensor.view(-1), guard])


@pytest.fixture
def triton_kernel(request, monkeypatch):
    """The kernel under watch: on the GPU for a test marked cuda, and otherwise in Triton's interpreter."""
    on_gpu = request.node.get_closest_marker("cuda") is not None
    if on_gpu == (os.environ.get("TRITON_INTERPRET") == "1"):
        pytest.skip("Triton is being interpreted" if on_gpu else "needs Triton's interpreter: run scripts/test-triton")
    from fa_torch.training.engines.triton import kernel

    monkeypatch.setattr(kernel, "run", watched := WatchedKernel(kernel.run, monkeypatch))
    return watched
