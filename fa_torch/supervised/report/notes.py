"""Tell the user what was done with each column, and how the rows were split."""

import numpy as np

from fa_torch.data.copies import count_copies
from fa_torch.data.missing_codes import find_missing_codes
from fa_torch.data.splits import NON_TEST
from fa_torch.supervised.prepared import FitSpec

_MOST_NAMES = 60


def _listed(names: list[str], most: int = _MOST_NAMES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_splits(spec: FitSpec) -> list[str]:
    """Which question the scores answer, and which rows they leave out."""
    prepared, validation, lines = spec.prepared, spec.config.validation, []
    group, time = validation.group, validation.time
    if group and time:
        lines.append(
            f"These scores are for a new {group} at a later {time}: every split trains on earlier rows, and scores "
            f"on later rows with other values of {group}."
        )
    elif group:
        lines.append(f"These scores are for a new {group}: rows with the same one stay together in every split.")
    elif time:
        lines.append(f"These scores are for a later {time}: every split trains on earlier rows, and scores on later.")
    omitted = 0 if prepared.strata.omitted is None else int(prepared.strata.omitted.sum())
    undated = 0 if prepared.data.times is None else int(np.isnan(prepared.data.times).sum())
    if undated:
        lines.append(f"{undated:,} rows have no {time}, so only the final fit uses them.")
    if prepared.copies is not None:
        handling = f"Only the final fit uses {omitted - undated:,} of them, so that no" if omitted > undated else "No"
        lines.append(
            f"{count_copies(prepared.copies):,} rows are copies of others, more than chance explains. "
            f"{handling} split has a row on one side and its copy on the other."
        )
    if (test_file := prepared.test_file) and (count := len(test_file.whole) - len(test_file.scored)):
        lines.append(
            f"The test leaves out {count:,} of its {len(test_file.whole):,} rows, because {test_file.overlap}."
        )
    return lines


def describe_missing_codes(spec: FitSpec) -> list[str]:
    data = spec.data
    if spec.config.data.name != "table":
        return []
    inputs = zip(
        (column for column in data.inputs.specs if column.kind != "category"), data.inputs.numbers.T, strict=True
    )
    targets = () if data.classes else zip(data.targets, data.y.T, strict=True)
    found = find_missing_codes(
        {column.name: values for column, values in (*targets, *inputs) if column.kind == "number"}
    )
    return [
        f"{code} looks like a code for missing in {_listed(names, 5)}, but was taken as a number. "
        f"If it is one, these scores are wrong: add it to data.missing."
        for code, names in found.items()
    ]


def describe_data(spec: FitSpec) -> list[str]:
    prepared, config = spec.prepared, spec.config
    data, inputs = prepared.data, prepared.data.inputs
    test_file = prepared.test_file and prepared.test_file.scored
    n_test = len(test_file or prepared.splits.test)
    target = ", ".join(column.name for column in data.targets)
    if data.classes:
        counts = np.bincount(data.y[:, 0].astype(int))
        target += f" ({_listed([f'{name}: {count:,}' for name, count in zip(data.classes, counts, strict=True)], 12)})"
        target += f"; the positive class is {data.classes[1]}" if len(data.classes) == 2 else ""
    held = f", {n_test:,} {'more' if test_file else 'of them'} set aside for the test" if n_test else ""
    notes = [f"{len(data):,} rows{held}. Target: {target}.", *data.notes, *(test_file.notes if test_file else ())]
    if config.data.name != "table":
        return notes
    gaps = dict(zip(inputs.number_names, prepared.missing_counts.tolist(), strict=True))
    for kind, title in (("number", "Numbers"), ("date", "Dates, as days")):
        names = [column.name for column in inputs.specs if column.kind == kind]
        shown = [f"{name} ({gaps[name]:,} missing, imputed)" if gaps[name] else name for name in names]
        notes += [f"{title}: {_listed(shown)}."] if names else []
    shown = []
    kept = prepared.levels(config, NON_TEST)
    for name, codes, seen, own in zip(inputs.category_names, inputs.codes.T, inputs.levels, kept, strict=True):
        facts = {"levels": len(seen), "rare ones pooled": own.pooled * (len(seen) - sum(map(bool, own.kept)))}
        facts["missing, as a level" if "" in own.kept else "missing, pooled"] = int((codes < 0).sum())
        shown.append(f"{name} ({', '.join(f'{count:,} {what}' for what, count in facts.items() if count)})")
    return notes + ([f"Categories, one-hot: {_listed(shown)}."] if shown else [])
