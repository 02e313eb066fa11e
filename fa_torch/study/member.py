"""A member is one model: a setting, a seed and a fold. Its ID is a hash of those three."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from fa_torch.config import keys
from fa_torch.config.section import trait
from fa_torch.config.study import C, Setting, may_change
from fa_torch.imports import source_hash


class Member(NamedTuple):
    setting: int  # An index into the task's settings.
    seed: int
    fold: int | None = None


def _canonical_form(setting: Setting[C]) -> str:
    """The keys that decide a member's result and differ from their defaults, so that a new key changes no ID."""
    schema, stated = type(setting.config), dict[str, object]()
    fields = keys.fields(schema)
    for name, value in keys.values(setting.config).items():
        if value == fields[name].default or name in ("seeds", "select"):
            continue
        if trait(fields[name], "refers") == "import":  # A module may move, and so may a file that is not swept.
            stated[name] = PurePath(value).name, source_hash(value)
        elif not may_change(schema, name) or any(keys.within(name, swept) for swept in setting.swept):
            stated[name] = sorted(value.items()) if isinstance(value, dict) else value
    return ascii(sorted(stated.items()))


def member_ids(settings: Sequence[Setting[C]], members: Sequence[Member]) -> list[str]:
    """Distinct IDs that depend neither on the other settings nor on the keys that may change on resuming."""
    seen, hashes = Counter[str](), []
    for form in map(_canonical_form, settings):
        hashes.append(xxh3_128_hexdigest(f"{form} {seen[form]}".encode()))
        seen[form] += 1  # Two folders may hold modules of the same name and text.
    return [xxh3_128_hexdigest(f"{hashes[setting]} {seed} {fold}".encode()) for setting, seed, fold in members]
