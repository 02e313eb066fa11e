"""The log in SQLite, shared by threads and processes. A write is committed before its call returns."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import from_json, to_json

from fa_torch.bandits.live.checks import Action, Context
from fa_torch.bandits.live.log import ArmStatus, DecisionRow, Event, ImportedRow, LogHead, MemoryLog, already_rewarded
from fa_torch.errors import UserError
from fa_torch.storage.files import check_format

FORMAT = 2
_APPLICATION = 0x66615F74  # "fa_t"
_WAIT_SECONDS = 120.0
_CHECKPOINT_DECISIONS, _CHECKPOINT_REWARDS = 320, 2048  # The former is about SQLite's own 1,000 pages.
_VERIFIED_BYTES = 2**26  # A store up to this size is checked in full whenever it is opened.
_DAMAGE_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_TABLES = (
    "arms (place INTEGER PRIMARY KEY, key TEXT UNIQUE, name TEXT, standing TEXT, changes INTEGER)",
    "decisions (number INTEGER PRIMARY KEY, tag TEXT, time REAL, arm INTEGER, propensity REAL, offered BLOB,"
    " context TEXT)",
    "rewards (number INTEGER PRIMARY KEY, decision INTEGER UNIQUE, reward REAL)",
    "snapshots (agent TEXT PRIMARY KEY, progress INTEGER, header TEXT, arrays BLOB)",
    "settings (name TEXT PRIMARY KEY, value TEXT)",
    "imported (id TEXT PRIMARY KEY, number INTEGER, arm INTEGER, reward REAL) WITHOUT ROWID",
)
_HEAD = """SELECT (SELECT ifnull(max(number), 0) FROM rewards), (SELECT ifnull(max(number), 0) FROM decisions),
    (SELECT ifnull(sum(changes), 0) FROM arms)"""
_ROWS = "SELECT d.*, r.reward FROM decisions d LEFT JOIN rewards r ON r.decision = d.number"
# The + keeps SQLite from sorting by way of the index, which would read every reward ever given.
_EVENTS = """
    SELECT +r.decision, arm, context, reward, propensity IS NULL,
    CASE WHEN propensity IS NULL THEN CAST(tag AS INTEGER) ELSE 0 END
    FROM rewards r CROSS JOIN decisions d ON d.number = r.decision WHERE r.number > ? AND r.number <= ?
    UNION ALL
    SELECT number, arm, context, NULL, 0, 0 FROM decisions d WHERE number > ? AND number <= ?
    AND NOT EXISTS (SELECT 1 FROM rewards r WHERE r.decision = d.number AND +r.number <= ?)
    ORDER BY 1
"""
# Decisions and rewards are numbered without gaps, and each is of the form that was written.
_LOG_IS_WHOLE = """
    SELECT (SELECT count(*) = ifnull(max(number), 0) AND count(*) = total(
        json_valid(context) AND abs(time) < 1e12 AND typeof(offered) = 'blob'
        AND arm BETWEEN 0 AND (SELECT max(place) FROM arms) AND ifnull(propensity, 1) BETWEEN 0 AND 1
    ) FROM decisions) AND (SELECT count(*) = ifnull(max(number), 0) AND count(*) = total(
        abs(reward) <= 1e30 AND decision BETWEEN 1 AND (SELECT max(number) FROM decisions)
    ) FROM rewards)
"""


class Store:
    dropped = 0  # It keeps every decision.

    def __init__(self, path: Path, fsync: bool, verify: bool = False) -> None:
        """verify: check the whole file for damage, however large it is."""
        self.path, self._fsync = path.expanduser().absolute(), fsync
        self._connection: sqlite3.Connection | None = None
        self._checkpointer: sqlite3.Connection | None = None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._prepare(verify)
        except (sqlite3.Error, OSError, UserError) as error:
            self.disconnect()
            if isinstance(error, UserError):
                raise
            raise UserError(f"store: cannot open {path}: {getattr(error, 'strerror', None) or error}.") from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, _WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
        connection.execute("PRAGMA wal_autocheckpoint = 0")  # See `checkpoint`.
        return connection

    def disconnect(self) -> None:
        """The next statement connects again. SQLite's locks break if a connection is carried across a fork."""
        for connection in filter(None, (self._checkpointer, self._connection)):
            connection.close()
        self._connection = self._checkpointer = None

    def checkpoint(self) -> None:
        """Copy the write-ahead log into the database, while holding the write lock.

        Before SQLite 3.51.3, a checkpoint that starts while another connection commits can lose that commit
        (sqlite.org/wal.html#walresetbug). Automatic checkpoints run without the write lock, so they are off.
        The one on closing is safe: only the last connection makes it, under an exclusive lock.
        """
        with self.transaction(), self._naming_damage():
            self._checkpointer = self._checkpointer or self._connect()  # A connection in a transaction cannot.
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _damaged(self, cause: object) -> UserError:
        remedy = "Restore it from a backup, or name a new file."
        return UserError(f"store: {self.path} is damaged, or is not a bandit's store ({str(cause)[:100]}). {remedy}")

    def _as_damage(self, error: Exception) -> Exception:
        """A busy, full or read-only disk is no damage. A value that cannot be decoded is."""
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        return self._damaged(error) if code in _DAMAGE_CODES and not isinstance(error, UserError) else error

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, ValueError, TypeError, KeyError) as error:
            raise self._as_damage(error) from None

    def _run(self, statement: str, values: tuple[Any, ...] = ()) -> sqlite3.Cursor:
        try:
            self._connection = self._connection or self._connect()
            return self._connection.execute(statement, values)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise self._as_damage(error) from None

    def _one(self, statement: str, values: tuple[Any, ...] = ()) -> Any:
        with self._naming_damage():
            rows = self._run(statement, values).fetchall()  # To the end, so that no read stays open.
        return rows[0] if rows else None

    def _verify(self) -> None:
        """Read the whole file, and refuse it if it is damaged."""
        if (problem := self._one("PRAGMA integrity_check(1)")[0]) != "ok":
            raise self._damaged(problem.splitlines()[-1])
        if not self._one(_LOG_IS_WHOLE)[0]:
            raise self._damaged("rows of its log are missing or unreadable")

    def _format(self) -> int:
        """0 for a new file."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, n_tables = self._one(query)
        if application == _APPLICATION:
            check_format(self.path, version, FORMAT)
        elif application or n_tables:
            raise UserError(f"store: {self.path} is another program's database. Name a file of the bandit's own.")
        return int(version) if application else 0

    def _prepare(self, verify: bool) -> None:
        version, deadline = self._format(), time.monotonic() + _WAIT_SECONDS
        size, wal = self.path.stat().st_size, Path(f"{self.path}-wal")
        # SQLite pads a partial page with zeros. Only an interrupted checkpoint may leave one, beside its log.
        if size % self._one("PRAGMA page_size")[0] and not (wal.exists() and wal.stat().st_size):
            raise self._damaged("it is cut short")
        if version and (verify or size <= _VERIFIED_BYTES):
            self._verify()
        while True:
            try:
                self._one("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # This change does not wait for a busy file by itself.
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        if version < FORMAT:
            with self.transaction():
                if self._format() == 1:  # Asked again, because another worker may just have migrated it.
                    self._migrate_snapshots()
                for table in _TABLES:
                    self._run(f"CREATE TABLE IF NOT EXISTS {table}")
                self._run(f"PRAGMA application_id = {_APPLICATION}")
                self._run(f"PRAGMA user_version = {FORMAT}")

    def _migrate_snapshots(self) -> None:
        """Format 1 had no checksums, and no record of outliers or of the order of rewards."""
        with self._naming_damage():
            for agent, progress, text, arrays in self._run("SELECT * FROM snapshots").fetchall():
                header = json.loads(text)
                counts = header["counts"]
                latest = self._one("SELECT ifnull(max(decision), 0) FROM rewards WHERE number <= ?", (counts["seen"],))
                header["feedback"] = {"latest": latest[0], "lowest": counts.pop("low"), "highest": counts.pop("high")}
                header["extremes"], header["vocabulary"]["ranges"] = {}, {}
                del counts["reports_default"]
                self.save_snapshot(agent, progress, header, arrays)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        assert self._connection
        with self._connection:
            yield

    def head(self) -> LogHead:
        return LogHead(*self._one(_HEAD))

    def arms(self) -> list[tuple[Action, ArmStatus]]:
        """In the order of their places, which never change."""
        with self._naming_damage():
            rows = self._run("SELECT name, standing FROM arms ORDER BY place").fetchall()
            return [(json.loads(name), status) for name, status in rows]

    def set_arm(self, name: Action, status: ArmStatus) -> None:
        self._run(
            "INSERT INTO arms VALUES ((SELECT count(*) FROM arms), ?, ?, ?, 1) ON CONFLICT (key)"
            " DO UPDATE SET name = excluded.name, standing = excluded.standing, changes = changes + 1",
            (str(name), json.dumps(name), status),
        )

    def add_decision(
        self, tag: str, time: float, arm: int, propensity: float | None, offered: bytes, context: Context
    ) -> int:
        values = tag, time, arm, propensity, offered, to_json(context).decode()
        return self._insert("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?)", values, _CHECKPOINT_DECISIONS)

    def add_reward(self, decision_id: str, number: int, reward: float) -> int:
        try:
            return self._insert("INSERT INTO rewards VALUES (NULL, ?, ?)", (number, reward), _CHECKPOINT_REWARDS)
        except sqlite3.IntegrityError:
            raise already_rewarded(decision_id) from None

    def _insert(self, statement: str, values: tuple[Any, ...], checkpoint_every: int) -> int:
        cursor = self._run(statement, values)
        number = cursor.lastrowid or 0
        if number % checkpoint_every == 0 and not cursor.connection.in_transaction:
            with suppress(sqlite3.OperationalError):  # The row is committed, and a later checkpoint will copy it.
                self.checkpoint()
        return number

    def find(self, number: int) -> DecisionRow | None:
        found = self._one(f"{_ROWS} WHERE d.number = ?", (number,))
        with self._naming_damage():
            return _row(found) if found else None

    def has_decision(self, tag: str, number: int) -> bool:
        return bool(self._one("SELECT 1 FROM decisions WHERE number = ? AND tag = ?", (number, tag)))

    def find_imported(self, decision_id: str) -> ImportedRow | None:
        found = self._one("SELECT number, arm, reward FROM imported WHERE id = ?", (decision_id,))
        return ImportedRow(*found) if found else None

    def remember_imported(self, decision_id: str, row: ImportedRow) -> None:
        self._run("INSERT OR REPLACE INTO imported VALUES (?, ?, ?, ?)", (decision_id, *row))

    def last_expired(self, expiry: float, latest: float, start: int, stop: int) -> int:
        """The end of the run of decisions after `start`, up to `stop`, whose times are not in (expiry, latest]."""
        query = "SELECT number FROM decisions WHERE number > ? AND time > ? AND time <= ? ORDER BY 1 LIMIT 1"
        waiting = self._one(query, (start, expiry, latest))
        return min(stop, waiting[0] - 1) if waiting else stop

    def events(self, seen: int, rewards: int, settled: int, expired: int) -> Iterator[Event]:
        """By decision: the rewards in (seen, rewards], and the decisions in (settled, expired] with none so far."""
        with self._naming_damage(), closing(self._run(_EVENTS, (seen, rewards, settled, expired, rewards))) as found:
            for number, arm, context, reward, imported, replaces in found:
                yield Event(number, arm, from_json(context), reward, imported, replaces)

    def rows(self) -> list[DecisionRow]:
        with self._naming_damage():
            return [_row(found) for found in self._run(f"{_ROWS} ORDER BY d.number")]

    def get(self, name: str) -> Any:
        with self._naming_damage():
            found = self._one("SELECT value FROM settings WHERE name = ?", (name,))
            return json.loads(found[0]) if found else None

    def put(self, name: str, value: Any) -> None:
        self._run("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def saved_progress(self, agent: str) -> int:
        return int((self._one("SELECT progress FROM snapshots WHERE agent = ?", (agent,)) or [-1])[0])

    def snapshot(self, agent: str) -> tuple[dict[str, Any], bytes] | None:
        if not (found := self._one("SELECT header, arrays FROM snapshots WHERE agent = ?", (agent,))):
            return None
        with self._naming_damage():
            header, arrays, head = json.loads(found[0]), found[1], self.head()
            if header.pop("checksum") != _checksum(header, arrays):
                raise self._damaged("a snapshot fails its checksum; deleting it rebuilds the model from the log")
            if header["counts"]["seen"] > head.rewards or header["counts"]["settled"] > head.decisions:
                raise self._damaged("the end of its log is missing")
        return header, arrays

    def save_snapshot(self, agent: str, progress: int, header: dict[str, Any], arrays: bytes) -> None:
        text = json.dumps(header | {"checksum": _checksum(header, arrays)})
        self._run("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?)", (agent, progress, text, arrays))


EventLog = MemoryLog | Store


def _checksum(header: dict[str, Any], arrays: bytes) -> int:
    return xxhash.xxh3_64_intdigest(arrays, xxhash.xxh3_64_intdigest(json.dumps(header).encode()))


def _row(found: tuple[Any, ...]) -> DecisionRow:
    return DecisionRow._make((*found[:6], from_json(found[6]), found[7]))
