"""Creating a SQLite store so that a kill or a full disk leaves it whole or absent."""

import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from sqlalchemy.engine import make_url

from voxmill.files import flush, remove_partials, scratch_path_for

# Each query counts what somebody has put into a store. MLflow itself adds the experiment 0.
CONTENT = {
    "experiments": "select count(*) from experiments where experiment_id != 0",
    "runs": "select count(*) from runs",
    "registered_models": "select count(*) from registered_models",
}


def ensure_database(uri: str) -> None:
    """Make sure that a SQLite store is there and whole. Other stores are left to MLflow. The caller holds the lock.

    Creating a store takes seconds, and MLflow cannot carry on from one that is half created.
    """
    name = make_url(uri).database if uri.startswith("sqlite:") else None
    if not name or name == ":memory:":
        return
    file = Path(name)
    if file.exists() and (_has_content(file) or _opens(file)):
        return
    remove_partials(file)
    with scratch_path_for(file) as folder:
        folder.mkdir()
        MlflowClient(f"sqlite:///{folder / file.name}").search_experiments()
        # SQLite would apply an earlier file's journal to the new one.
        file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
        (folder / file.name).replace(file)
        flush(file.parent)


def _has_content(file: Path) -> bool:
    with closing(sqlite3.connect(file)) as database:
        tables = {name for (name,) in database.execute("select name from sqlite_master")}
        counts = [query for table, query in CONTENT.items() if table in tables]
        return any(database.execute(query).fetchone()[0] for query in counts)


def _opens(file: Path) -> bool:
    """Tell whether MLflow can open a SQLite store.

    MLflow keeps a connection for each URI. So this asks by another, which nothing uses once the file is replaced.
    """
    if not file.stat().st_size:
        return False
    try:
        MlflowClient(f"sqlite:///{file}?timeout=19").search_experiments()
    except Exception:
        return False
    return True
