"""Refuse units so extreme that a fit would overflow, or round to zero."""

from collections.abc import Iterable

from fa_torch.data.columns import ColumnSpec
from fa_torch.errors import UserError


def require_magnitudes(specs: Iterable[ColumnSpec], exponent: float, purpose: str = "") -> None:
    """Each column's largest absolute value must be 0, or lie between 10^-exponent and 10^exponent."""
    bound, faults = 10.0**exponent, []
    for spec in specs:
        peak = spec.peak
        if peak > bound:
            faults.append(f"{spec.name} reaches {peak:.3g}, which is too large{purpose}: the limit is {bound:.3g}.")
        elif 0 < peak < 1 / bound:
            faults.append(
                f"{spec.name} reaches only {peak:.3g}, which is too small{purpose}: the limit is {1 / bound:.3g}."
            )
    if faults:
        raise UserError(" ".join([*faults[:10], "Change the unit."]))
