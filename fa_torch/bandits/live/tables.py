"""Export a live bandit's log as a table, and import a table into it."""

import json
import time
from collections.abc import Mapping
from functools import cache
from math import inf, nan
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import parquet

from fa_torch.bandits.live.log import DECISION_ID, DecisionRow, Event, ImportedRow, MemoryLog, latest_plausible
from fa_torch.bandits.live.store import Store
from fa_torch.bandits.live.worker import LiveWorker
from fa_torch.bandits.logs.cells import PREFIX
from fa_torch.bandits.logs.reader import OWN_COLUMNS, LoggedRounds, read_logged, reused_id
from fa_torch.config.keys import from_keywords
from fa_torch.config.offpolicy import LogConfig
from fa_torch.data.tables import write_csv
from fa_torch.errors import UserError
from fa_torch.storage.files import replacing


def _exportable(rows: list[DecisionRow], window: float) -> list[DecisionRow]:
    """The decisions to export.

    Clicks arrive before default rewards, so while any decision inside the window is still waiting, the ones
    there that have a reward are no fair sample, and all are left out.
    """
    if window == inf:
        return [row for row in rows if row.reward is not None]
    now, times = time.time(), np.array([row.time for row in rows])
    # Decisions are numbered in the order of their true times, which corrects those made under a wrong clock.
    times[1:-1] = np.median([times[:-2], times[1:-1], times[2:]], axis=0)
    plausible = times <= latest_plausible(now, window)
    times = np.maximum.accumulate(np.where(plausible, times, times[plausible.argmax()] if len(rows) else 0.0))
    expired = int(np.count_nonzero(times <= now - window))
    return rows[:expired] if any(row.reward is None for row in rows[expired:]) else rows


def _column(values: list[Any]) -> Any:
    """A key that held both numbers and text becomes text."""
    if any(isinstance(value, str) for value in values):
        return [value if value is None else str(value) for value in values]
    return pd.to_numeric(pd.Series([nan if value is None else value for value in values]))


def _column_name(key: str) -> str:
    return PREFIX + key if key in OWN_COLUMNS or key.startswith(PREFIX) or not key.strip() else key


def _is_export(path: Path) -> bool:
    try:
        names = parquet.read_schema(path).names if path.suffix.lower() == ".parquet" else pd.read_csv(path, nrows=0)
    except ValueError:
        return False
    return list(names)[: len(OWN_COLUMNS)] == list(OWN_COLUMNS)


def export_table(worker: LiveWorker, path: Path | None) -> pd.DataFrame:
    if path and path.suffix.lower() in (".xlsx", ".xls"):
        raise UserError(f"{path}: an export is written as CSV or Parquet. Name a .csv or .parquet file.")
    if path and path.exists():
        if isinstance(worker.log, Store) and path.samefile(worker.log.path):
            raise UserError(f"{path} is the bandit's store. Choose another file for the export.")
        if path.is_file() and path.stat().st_size and not _is_export(path):
            raise UserError(f"{path} exists and is not an earlier export. Choose another file, or remove that one.")
    if isinstance(worker.log, Store):
        reader = Store(worker.log.path, fsync=False, verify=True)  # A second connection blocks no other thread.
        try:
            rows, arms = reader.rows(), reader.arms()
        finally:
            reader.disconnect()
    else:
        with worker.lock:
            rows, arms = worker.log.rows(), worker.log.arms()
    rows = _exportable([row for row in rows if row.propensity is not None], worker.config.reward_window)

    @cache
    def offered(bits: bytes) -> str:
        mask = int.from_bytes(bits, "little")
        return json.dumps([name for place, (name, _) in enumerate(arms) if mask >> place & 1], ensure_ascii=False)

    @cache
    def text_keys(keys: tuple[str, ...]) -> str:
        return json.dumps([_column_name(key) for key in keys], ensure_ascii=False)

    own = (
        [f"{row.tag}-{row.number}" for row in rows],
        pd.to_datetime([round(row.time * 1e6) for row in rows], unit="us", utc=True),
        _column([arms[row.arm][0] for row in rows]),
        [float(worker.config.default_reward) if row.reward is None else row.reward for row in rows],
        [row.propensity for row in rows],
        [offered(row.offered) for row in rows],
        [text_keys(tuple(key for key, value in row.context.items() if isinstance(value, str))) for row in rows],
    )
    columns = dict(zip(OWN_COLUMNS, own, strict=True))
    for key in dict.fromkeys(key for row in rows for key in row.context):
        columns[_column_name(key)] = _column([row.context.get(key) for row in rows])
    frame = pd.DataFrame(columns)
    if path and path.suffix.lower() == ".parquet":
        with replacing(path) as draft:
            frame.to_parquet(draft, index=False)
    elif path:
        write_csv(path, frame)
    return frame


def import_table(worker: LiveWorker, table: str | PathLike[str] | pd.DataFrame, options: Mapping[str, Any]) -> int:
    with worker.lock:
        inputs, names = worker.model.vocabulary.inputs, list(worker.places)
    config, default = from_keywords(LogConfig, options), worker.config.default_reward
    logged = read_logged(table, config, inputs, names, weighted=False, default_reward=default)
    log, name = worker.log, f"imported {logged.fingerprint}"
    with worker.lock:
        if (count := len({spec.name for spec in logged.columns.specs})) > worker.model.vocabulary.limit:
            raise UserError(f"The table has {count:,} context columns. Raise max_inputs, or drop some.")
        with log.transaction():
            known = log.get(name)  # The count of its rows, or "by ID" if they are recognised one by one.
            if known and (known != "by ID" or not any(logged.ids)):
                return 0
            rows = _unlearned_rows(worker, logged, skip_anonymous=bool(known))
            worker.register_arms(logged.arms, "known")
            _append_rows(worker, logged, rows)
            log.put(name, "by ID" if any(logged.ids) else len(logged.rewards))
        worker.catch_up()
    return sum(not replaces for replaces in rows.values())


def _unlearned_rows(worker: LiveWorker, logged: LoggedRounds, skip_anonymous: bool) -> dict[int, int]:
    """Each row with something new, and the number of the imported decision whose default reward it replaces, or 0."""
    log = worker.log
    rows: dict[int, int] = {}
    names = [str(name) for name, _ in log.arms()]
    for row, decision_id in enumerate(logged.ids):
        if not decision_id:
            rows |= {} if skip_anonymous else {row: 0}
        elif earlier := log.find_imported(decision_id):
            if names[earlier.arm] != logged.arms[logged.actions[row]]:
                raise reused_id(logged.table, row, decision_id)
            if earlier.reward == worker.config.default_reward != logged.rewards[row]:
                rows[row] = earlier.number
        elif not ((parts := DECISION_ID.fullmatch(decision_id)) and log.has_decision(parts[1], int(parts[2]))):
            rows[row] = 0
    return rows


def _append_rows(worker: LiveWorker, logged: LoggedRounds, rows: dict[int, int]) -> None:
    log = worker.log
    places = {str(arm): place for place, (arm, _) in enumerate(log.arms())}
    if isinstance(log, MemoryLog):
        worker.catch_up()
    for row, context in enumerate(logged.contexts()):
        if row in rows:
            arm, reward = places[logged.arms[logged.actions[row]]], float(logged.rewards[row])
            number = log.add_decision(str(rows[row] or ""), 0.0, arm, None, b"", context)
            log.add_reward("", number, reward)
            if logged.ids[row]:
                log.remember_imported(logged.ids[row], ImportedRow(number, arm, reward))
            if isinstance(log, MemoryLog):  # A store's rows are learned once they are committed.
                worker.model.learn_event(Event(number, arm, context, reward, True, rows[row]))
                worker.model.position.seen += 1
