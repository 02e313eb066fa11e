"""Dropout and batch normalisation inside `vmap`, as each member of a stack would have them alone."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from fa_torch.training.engines.layers import TrainingLayers


class MaskSpec(NamedTuple):
    size: int
    keep: float
    dtype: torch.dtype


class MemberLayers(TrainingLayers):
    """Each member's dropout masks follow from its seed. Members of one seed share them."""

    place: Tensor  # Inside vmap, this member's entry of `places`.

    def __init__(self, places: Tensor, seeds: Sequence[int] = (), given: Sequence[Tensor] = ()) -> None:
        """places: (m,) each member's row in a table of masks, which is drawn from the seeds unless it is given."""
        super().__init__()
        self.places, self._seeds, self._given = places, seeds, given
        self.asked: list[MaskSpec] = []

    @classmethod
    def seeded(cls, seeds: list[int], send: Callable[[tuple[int, ...]], Tensor]) -> Self:
        """seeds: each member's, or none for torch's own generator. send: puts integers on the device."""
        places = {seed: place for place, seed in enumerate(dict.fromkeys(seeds))}
        return cls(send(tuple(places[seed] for seed in seeds) or (0,)), list(places))

    @cached_property
    def _generators(self) -> Sequence[torch.Generator | None]:
        return [torch.Generator(self.places.device).manual_seed(seed) for seed in self._seeds] or [None]

    def _draw(self, spec: MaskSpec) -> Tensor:
        with torch._C._DisableFuncTorch():  # vmap refuses even a draw that involves no batched tensor.
            masks = torch.empty(len(self._generators), spec.size, dtype=spec.dtype, device=self.places.device)
            for mask, generator in zip(masks.unbind(), self._generators, strict=True):
                mask.bernoulli_(spec.keep, generator=generator)
            masks /= spec.keep
        return masks

    def draw_for_members(self, specs: Sequence[MaskSpec]) -> list[Tensor]:
        """(m, size) each: the masks that a forward pass would draw."""
        return [self._draw(spec).index_select(0, self.places) for spec in specs]

    def rewrites_batch_norm(self, values: Tensor) -> bool:
        return values.ndim == 2  # vmap's own rule would transpose these, which slows every operation after it.

    def mask(self, shape: torch.Size, keep: float, dtype: torch.dtype) -> Tensor:
        self.asked.append(spec := MaskSpec(shape.numel(), keep, dtype))
        masks = self._given[len(self.asked) - 1] if self._given else self._draw(spec)
        return (masks if len(masks) == 1 else nn.functional.embedding(self.place, masks)).view(shape)
