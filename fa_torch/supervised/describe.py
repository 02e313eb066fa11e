"""Tell the user what was done with each column."""

import numpy as np

from fa_torch.data.splits import NON_TEST
from fa_torch.supervised.problem import Job

_MOST_NAMES = 60


def _listed(names: list[str], most: int = _MOST_NAMES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_data(job: Job) -> list[str]:
    problem, config = job.problem, job.config
    data, inputs = problem.data, problem.data.inputs
    n_test = len(problem.fixed_test or problem.splits.test)
    target = ", ".join(spec.name for spec in data.targets)
    if data.classes:
        counts = np.bincount(data.y[:, 0].astype(int))
        target += f" ({_listed([f'{name}: {count:,}' for name, count in zip(data.classes, counts, strict=True)], 12)})"
        target += f"; the positive class is {data.classes[1]}" if len(data.classes) == 2 else ""
    held = f", {n_test:,} {'more' if problem.fixed_test else 'of them'} set aside for the test" if n_test else ""
    notes = [
        f"{len(data):,} rows{held}. Target: {target}.",
        *data.notes,
        *(problem.fixed_test.notes if problem.fixed_test else ()),
    ]
    if config.validation.group:
        notes.append(f"Rows with the same {config.validation.group} stay together in every split.")
    if config.validation.time:
        notes.append(f"Every split trains on earlier {config.validation.time} and scores on later.")
    if config.data.name != "table":
        return notes
    gaps = dict(zip(inputs.number_names, problem.missing_counts.tolist(), strict=True))
    for kind, title in (("number", "Numbers"), ("date", "Dates, as days")):
        names = [spec.name for spec in inputs.specs if spec.kind == kind]
        shown = [f"{name} ({gaps[name]:,} missing, imputed)" if gaps[name] else name for name in names]
        notes += [f"{title}: {_listed(shown)}."] if names else []
    shown = []
    kept = problem.levels(config, NON_TEST)
    for name, codes, seen, own in zip(inputs.category_names, inputs.codes.T, inputs.levels, kept, strict=True):
        facts = {"levels": len(seen), "rare ones pooled": own.pooled * (len(seen) - sum(map(bool, own.kept)))}
        facts["missing, as a level" if "" in own.kept else "missing, pooled"] = int((codes < 0).sum())
        shown.append(f"{name} ({', '.join(f'{count:,} {what}' for what, count in facts.items() if count)})")
    return notes + ([f"Categories, one-hot: {_listed(shown)}."] if shown else [])
