"""A member is one model: a setting, a seed and a fold. Its ID is a hash of those three."""

from collections import Counter
from collections.abc import Container, Sequence
from pathlib import PurePath
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from fa_torch.config import keys
from fa_torch.config.section import field_metadata
from fa_torch.config.study import C, Setting, may_change
from fa_torch.imports import source_hash


class Member(NamedTuple):
    setting: int  # An index into the task's settings.
    seed: int
    fold: int | None = None


class Lineage(NamedTuple):
    """Names a member whatever the length of its training, in every study that it is part of."""

    setting: str  # A hash.
    seed: int
    fold: int | None


def _canonical_form(setting: Setting[C], ignored: Container[str]) -> str:
    """The keys that decide a member's result and differ from their defaults, so that a new key changes no ID."""
    schema, stated = type(setting.config), dict[str, object]()
    fields = keys.fields(schema)
    for name, value in keys.values(setting.config).items():
        if value == fields[name].default or name in ignored or name.partition(".")[0] in ("seeds", "select", "search"):
            continue
        # A module may move, and so may a file that is not swept.
        if field_metadata(fields[name], "refers") == "import":
            stated[name] = PurePath(value).name, source_hash(value)
        elif not may_change(schema, name) or any(keys.within(name, swept) for swept in setting.swept):
            stated[name] = sorted(value.items()) if isinstance(value, dict) else value
    return ascii(sorted(stated.items()))


def lineages(
    settings: Sequence[Setting[C]], members: Sequence[Member], ignored: Container[str], lengths: Sequence[object]
) -> list[Lineage]:
    """ignored: keys to leave out of the hash. lengths: by setting, what tells apart those that differ only in these."""
    seen, hashes = Counter[object](), []
    for setting, length in zip(settings, lengths, strict=True):
        form = _canonical_form(setting, ignored)
        hashes.append(xxh3_128_hexdigest(f"{form} {seen[form, length]}".encode()))
        seen[form, length] += 1  # Two folders may hold modules of the same name and text.
    return [Lineage(hashes[setting], seed, fold) for setting, seed, fold in members]


def member_ids(settings: Sequence[Setting[C]], members: Sequence[Member]) -> list[str]:
    """Distinct IDs that depend neither on the other settings nor on the keys that may change on resuming."""
    found = lineages(settings, members, (), [None] * len(settings))
    return [xxh3_128_hexdigest(f"{setting} {seed} {fold}".encode()) for setting, seed, fold in found]
