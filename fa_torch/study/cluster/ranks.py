"""The processes that torchrun started for one study. Without torchrun there is one."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed

from fa_torch.devices import ranks_per_gpu
from fa_torch.errors import RankLost, UserError

T = TypeVar("T")
# One rank's share may take days longer than another's. A dead rank is noticed by its closed connection.
_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankLost(f"rank {self.rank} stops because another rank has; its own output says why.") from error

    def from_main(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return work()
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = work()
            except UserError as error:
                message[1] = str(error)
        with self._communicating():
            distributed.broadcast_object_list(message, device=torch.device("cpu"))
        if message[1] is not None:
            raise UserError(message[1])
        return cast(T, message[0])

    def maximum(self, value: int) -> int:
        """The largest of the ranks' values, once all of them have got here."""
        if self.size == 1:
            return value
        values = torch.tensor([int(value)])
        with self._communicating():
            distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return int(values)

    def barrier(self) -> None:
        self.maximum(0)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
    time.sleep(0.1)  # gloo's threads need the GIL to free their last tensors, and abort once Python is finalising.


def join(device: str) -> Ranks:
    """gloo carries control messages and CPU gradients, and NCCL the gradients of ranks that have a GPU each."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return Ranks()
    # The group outlives the study: torchrun's store cannot serve a second one for the script's next study.
    if not distributed.is_initialized():
        gpus = device != "cpu" and torch.cuda.is_available() and distributed.is_nccl_available()
        nccl = gpus and ranks_per_gpu() == 1  # NCCL needs a GPU for each rank.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_TIMEOUT)
        atexit.register(_leave)
    return Ranks(distributed.get_rank(), distributed.get_world_size())
