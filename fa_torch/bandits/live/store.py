"""The log in SQLite, shared by threads and processes. A write is committed before its call returns."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from fa_torch.bandits.live.checks import Action, Context
from fa_torch.bandits.live.log import Event, Head, Log, Row, Standing, repeated
from fa_torch.errors import UserError
from fa_torch.study.files import check_format

FORMAT = 1
_APPLICATION = 0x66615F74  # "fa_t"
_WAIT_SECONDS = 120.0
_TABLES = (
    "arms (place INTEGER PRIMARY KEY, key TEXT UNIQUE, name TEXT, standing TEXT, changes INTEGER)",
    "decisions (number INTEGER PRIMARY KEY, tag TEXT, time REAL, arm INTEGER, propensity REAL, offered BLOB,"
    " context TEXT)",
    "rewards (number INTEGER PRIMARY KEY, decision INTEGER UNIQUE, reward REAL)",
    "snapshots (agent TEXT PRIMARY KEY, progress INTEGER, header TEXT, arrays BLOB)",
    "settings (name TEXT PRIMARY KEY, value TEXT)",
)
_ROWS = "SELECT d.*, r.reward FROM decisions d LEFT JOIN rewards r ON r.decision = d.number"
# The + keeps SQLite from sorting by way of the index, which would read every reward ever given.
_EVENTS = """
    SELECT +r.decision, arm, context, reward, propensity IS NULL
    FROM rewards r CROSS JOIN decisions d ON d.number = r.decision WHERE r.number > ? AND r.number <= ?
    UNION ALL
    SELECT number, arm, context, NULL, 0 FROM decisions d WHERE number > ? AND number <= ?
    AND NOT EXISTS (SELECT 1 FROM rewards r WHERE r.decision = d.number AND +r.number <= ?)
    ORDER BY 1
"""


class Store(Log):
    def __init__(self, path: Path, fsync: bool) -> None:
        self.path, self._fsync = path.expanduser().absolute(), fsync
        self._connection: sqlite3.Connection | None = None
        self._run: Callable[..., sqlite3.Cursor] = self._connect_and_run
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._prepare()
        except (sqlite3.Error, OSError, UserError) as error:
            self.disconnect()
            if isinstance(error, UserError):
                raise
            raise UserError(f"store: cannot open {path}: {getattr(error, 'strerror', None) or error}.") from None

    def _connect_and_run(self, *statement: Any) -> sqlite3.Cursor:
        self._connection = sqlite3.connect(self.path, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
        self._run = self._connection.execute
        return self._run(*statement)

    def disconnect(self) -> None:
        """The next statement connects again. SQLite's locks break if a connection is carried across a fork."""
        if self._connection:
            self._connection.close()
        self._connection, self._run = None, self._connect_and_run

    def _one(self, *statement: Any) -> Any:
        rows = self._run(*statement).fetchall()  # To the end, so that no read stays open.
        return rows[0] if rows else None

    def _is_new(self) -> bool:
        application, version, n_tables = self._one(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if application == _APPLICATION:
            check_format(self.path, version, FORMAT)
        elif application or n_tables:
            raise UserError(f"store: {self.path} is another program's database. Name a file of the bandit's own.")
        return bool(application == 0)

    def _prepare(self) -> None:
        new, deadline = self._is_new(), time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                self._one("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # This change does not wait for a busy file by itself.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        if new:
            with self.transaction():
                for table in _TABLES:
                    self._run(f"CREATE TABLE IF NOT EXISTS {table}")
                self._run(f"PRAGMA application_id = {_APPLICATION}")
                self._run(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        assert self._connection
        with self._connection:
            yield

    def head(self) -> Head:
        return Head(
            *self._one(
                "SELECT (SELECT ifnull(max(number), 0) FROM rewards), (SELECT ifnull(max(number), 0) FROM decisions),"
                " (SELECT ifnull(sum(changes), 0) FROM arms)"
            )
        )

    def arms(self) -> list[tuple[Action, Standing]]:
        rows = self._run("SELECT name, standing FROM arms ORDER BY place").fetchall()
        return [(json.loads(name), standing) for name, standing in rows]

    def set_arm(self, name: Action, standing: Standing) -> None:
        self._run(
            "INSERT INTO arms VALUES ((SELECT count(*) FROM arms), ?, ?, ?, 1) ON CONFLICT (key)"
            " DO UPDATE SET name = excluded.name, standing = excluded.standing, changes = changes + 1",
            (str(name), json.dumps(name), standing),
        )

    def add_decision(
        self, tag: str, time: float, arm: int, propensity: float | None, offered: bytes, context: Context
    ) -> int:
        values = tag, time, arm, propensity, offered, to_json(context).decode()
        return self._run("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0

    def add_reward(self, decision_id: str, number: int, reward: float) -> int:
        try:
            return self._run("INSERT INTO rewards VALUES (NULL, ?, ?)", (number, reward)).lastrowid or 0
        except sqlite3.IntegrityError:
            raise repeated(decision_id) from None

    def find(self, number: int) -> Row | None:
        found = self._one(f"{_ROWS} WHERE d.number = ?", (number,))
        return _row(found) if found else None

    def last_before(self, time: float, start: int, stop: int) -> int:
        later = self._one(
            "SELECT number FROM decisions WHERE number > ? AND time > ? ORDER BY 1 LIMIT 1", (start, time)
        )
        return min(stop, later[0] - 1) if later else stop

    def events(self, seen: int, rewards: int, settled: int, expired: int) -> Iterator[Event]:
        with closing(self._run(_EVENTS, (seen, rewards, settled, expired, rewards))) as found:
            for number, arm, context, reward, imported in found:
                yield number, arm, from_json(context), reward, imported

    def rows(self) -> list[Row]:
        return [_row(found) for found in self._run(f"{_ROWS} ORDER BY d.number")]

    def get(self, name: str) -> Any:
        found = self._one("SELECT value FROM settings WHERE name = ?", (name,))
        return json.loads(found[0]) if found else None

    def put(self, name: str, value: Any) -> None:
        self._run("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def saved_progress(self, agent: str) -> int:
        return int((self._one("SELECT progress FROM snapshots WHERE agent = ?", (agent,)) or [-1])[0])

    def snapshot(self, agent: str) -> tuple[dict[str, Any], bytes] | None:
        found = self._one("SELECT header, arrays FROM snapshots WHERE agent = ?", (agent,))
        return (json.loads(found[0]), found[1]) if found else None

    def save_snapshot(self, agent: str, progress: int, header: dict[str, Any], arrays: bytes) -> None:
        self._run("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?)", (agent, progress, json.dumps(header), arrays))


def _row(found: tuple[Any, ...]) -> Row:
    return Row._make((*found[:6], from_json(found[6]), found[7]))
