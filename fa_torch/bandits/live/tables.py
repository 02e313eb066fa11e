"""A live bandit's log as a table, and a table as part of its log."""

import json
import time
from collections.abc import Mapping
from functools import cache
from math import inf, nan
from pathlib import Path
from typing import Any

import pandas as pd

from fa_torch.bandits.live.log import MemoryLog, Row
from fa_torch.bandits.live.store import Store
from fa_torch.bandits.live.worker import Worker
from fa_torch.bandits.logged import OWN_COLUMNS, read_logged
from fa_torch.bandits.logged_cells import PREFIX
from fa_torch.config.keys import from_keywords
from fa_torch.config.offpolicy import LogConfig
from fa_torch.data.tables import write_csv
from fa_torch.errors import UserError
from fa_torch.study.files import replacing


def _settled(rows: list[Row], window: float) -> list[Row]:
    """The decisions to export.

    Clicks come sooner than silence does, so while any decision inside the window is still waiting, the ones
    there that have a reward are no fair sample, and all are left out.
    """
    if window == inf:
        return [row for row in rows if row.reward is not None]
    expiry = time.time() - window
    waiting = any(row.reward is None and row.time > expiry for row in rows)
    return [row for row in rows if row.time <= expiry] if waiting else rows


def _column(values: list[Any]) -> Any:
    """A key that held both numbers and text becomes text."""
    if any(isinstance(value, str) for value in values):
        return [value if value is None else str(value) for value in values]
    return pd.to_numeric(pd.Series([nan if value is None else value for value in values]))


def _column_name(key: str) -> str:
    return PREFIX + key if key in OWN_COLUMNS or key.startswith(PREFIX) or not key.strip() else key


def export_table(worker: Worker, path: Path | None) -> pd.DataFrame:
    if path and path.suffix.lower() in (".xlsx", ".xls"):
        raise UserError(f"{path}: an export is written as CSV or Parquet. Name a .csv or .parquet file.")
    if isinstance(worker.log, Store):
        if path and path.exists() and path.samefile(worker.log.path):
            raise UserError(f"{path} is the bandit's store. Choose another file for the export.")
        reader = Store(worker.log.path, fsync=False)  # Of its own, so that other threads carry on meanwhile.
        try:
            rows, arms = reader.rows(), reader.arms()
        finally:
            reader.disconnect()
    else:
        with worker.lock:
            rows, arms = worker.log.rows(), worker.log.arms()
    rows = _settled([row for row in rows if row.propensity is not None], worker.config.reward_window)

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


def import_table(worker: Worker, table: Any, options: Mapping[str, Any]) -> int:
    with worker.lock:
        inputs, names = worker.model.vocabulary.inputs, list(worker.places)
    logged = read_logged(table, from_keywords(LogConfig, options), inputs, names, weighted=False)
    log, name = worker.log, f"imported {logged.fingerprint}"
    with worker.lock:
        if (count := len({spec.name for spec in logged.columns.specs})) > worker.model.vocabulary.most:
            raise UserError(f"The table has {count:,} context columns. Raise max_inputs, or drop some.")
        with log.transaction():
            if log.get(name):
                return 0
            worker.enrol(logged.arms, "known")
            places = {str(arm): place for place, (arm, _) in enumerate(log.arms())}
            if isinstance(log, MemoryLog):
                worker.catch_up()
            rounds = zip(logged.contexts(), logged.actions.tolist(), logged.rewards.tolist(), strict=True)
            for context, action, reward in rounds:
                arm = places[logged.arms[action]]
                number = log.add_decision("", 0.0, arm, None, b"", context)
                position = log.add_reward("", number, reward)
                if isinstance(log, MemoryLog):  # A store's rows are learned once they are committed.
                    worker.model.take_imported(number, arm, context, reward)
                    worker.model.counts.seen = position
            log.put(name, len(logged.rewards))
        worker.catch_up()
    return len(logged.rewards)
