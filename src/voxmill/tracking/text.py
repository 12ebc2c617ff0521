"""The user's text as MLflow takes it, in keys, values and Markdown, and MLflow's errors as the user reads them."""

import re
from typing import Any

from voxmill.credentials import scrubbed
from voxmill.pipeline.sweep import as_text

LONGEST_VALUE = 5000


def setting_key(name: str) -> str:
    """Return the key of a setting. The keys within `args` are the user's own, and MLflow refuses most punctuation.

    >>> setting_key("model.args.size[0]")
    'model.args.size_0_'
    """
    return re.sub(r"[^\w. -]|\.(?=\.|$)", "_", name)


def metric_key(name: str) -> str:
    """Return the key of a metric, in which the names of datasets and classes are the user's own.

    >>> metric_key("day 1/dice/+Dox")
    'day 1/dice/_Dox'
    """
    return "/".join(map(setting_key, name.split("/")))


def as_value(value: Any) -> str:
    """Return the value of a parameter or a tag."""
    return as_text(value)[:LONGEST_VALUE]


def markdown_code(text: str) -> str:
    """Return Markdown that shows a text on one line, letter for letter.

    >>> markdown_code("*lr*"), markdown_code("a`b")
    ('`*lr*`', '`` a`b ``')
    """
    line = " ".join(text.split())
    longest_run = max(map(len, re.findall("`+", line)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {line} {fence}" if longest_run else f"{fence}{line}{fence}"


def describe(error: Exception) -> str:
    """Return an error as one short line, without credentials."""
    # SQLAlchemy's own words hide the database's, such as that the disk is full.
    cause = re.search(r"\(sqlite3\.\w+\) (.*)", str(error))
    return scrubbed(cause[1] if cause else str(error)).partition("\n")[0][:200].rstrip(".") or type(error).__name__
