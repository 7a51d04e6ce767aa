"""Where databases live, and opening one without harming it."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import platformdirs
from sqlite_utils import Database

from gemmgen import packaged
from gemmgen.errors import DatabaseError
from gemmgen.store.schema import APPLICATION_ID, TABLES, migrations

PathSpec = str | os.PathLike[str] | None

PACKAGED = packaged.DATABASE
_LOCK_WAIT_SECONDS = 30


def user_file() -> Path:
    return platformdirs.user_data_path("gemmgen", appauthor=False) / "profiles.db"


def named_file(db: PathSpec) -> Path | None:
    named = os.environ.get("GEMMGEN_DB") or None if db is None else db
    return None if named is None else Path(named).expanduser().absolute()


def file_to_write(db: PathSpec) -> Path:
    return named_file(db) or user_file()


def files_to_read(db: PathSpec) -> list[Path]:
    """The files in order of priority. Only a file that the caller names has to exist."""
    named = named_file(db)
    found = [path for path in (named, user_file(), PACKAGED) if path and os.access(path, os.F_OK)]
    return list(dict.fromkeys([named, *found] if named and db is not None else found))


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        damaged = getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT")
        advice = "; it is damaged or not a database, and was left as it is" if damaged else ""
        raise DatabaseError(f"cannot use {path}: {error}{advice}") from error


@contextmanager
def reading(path: Path) -> Iterator[Database]:
    """Open a file, migrating it in memory if it is old. Nothing is written to it or its folder."""
    with explaining(path):
        if not path.is_file():
            raise DatabaseError(f"there is no profile database at {path}")
        with closing(_committed_state(path)) as connection:
            db = _wrap(connection)
            connection.execute("BEGIN")  # One snapshot, whatever a tuner writes meanwhile.
            _require_ours(db, path)
            if migrations.pending(db):
                db = _wrap(_in_memory(connection))
                migrations.apply(db)
            with closing(db.conn):
                yield db


def open_for_writing(path: Path) -> Database:
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        db = _wrap(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS))
        try:
            with transaction(db):
                _require_ours(db, path)
                (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise DatabaseError(f"{path} is damaged, and was left as it is: {verdict}")
                migrations.apply(db)
        except BaseException:
            db.close()
            raise
        return db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    # Taking the write lock first makes a second writer wait instead of failing half-way.
    db.conn.execute("BEGIN IMMEDIATE")
    with db.conn:
        yield


def _wrap(connection: sqlite3.Connection) -> Database:
    connection.execute("PRAGMA trusted_schema = OFF")
    return Database(connection, execute_plugins=False)


def _committed_state(path: Path) -> sqlite3.Connection:
    # Path.as_uri would make a UNC path's server the URI's authority, which SQLite refuses.
    uri = f"file:{quote(os.fsencode(path), safe='')}?mode=ro"
    connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_WAIT_SECONDS)
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        connection.close()
        if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
            raise
        return _recovered_copy(path)
    return connection


def _recovered_copy(path: Path) -> sqlite3.Connection:
    """A killed writer left a journal, which only a writer may roll back: do that on a copy."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.db")
        shutil.copyfile(f"{path.resolve()}-journal", f"{copy}-journal")
        shutil.copyfile(path, copy)
        with closing(sqlite3.connect(copy)) as connection:
            return _in_memory(connection)


def _in_memory(connection: sqlite3.Connection) -> sqlite3.Connection:
    memory = sqlite3.connect(":memory:")
    connection.backup(memory)
    return memory


def _require_ours(db: Database, path: Path) -> None:
    (application,) = db.execute("PRAGMA application_id").fetchone()
    (objects,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    if not application and not objects:
        return
    if application != APPLICATION_ID or db.view_names() or db.triggers:
        raise DatabaseError(f"{path} is not a gemmgen database, and was left as it is")
    known = {migration.name for migration in migrations.pending(_wrap(sqlite3.connect(":memory:")))}
    if {migration.name for migration in migrations.applied(db)} - known:
        raise DatabaseError(f"{path} was written by a newer gemmgen; upgrade gemmgen to use it")
    if not migrations.pending(db) and (missing := TABLES - set(db.table_names())):
        raise DatabaseError(f"{path} is damaged: it has no table {', '.join(sorted(missing))}")
