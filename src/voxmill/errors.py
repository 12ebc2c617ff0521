"""Errors that the user can mend. They are shown as one message, without a traceback."""

import difflib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the key or file, the cause and the way out."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put the key or file in front of any `UserError` from within."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """
    >>> suggest("lables", ["raw", "labels"])
    'Did you mean "labels"?'
    """
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def by(sides: Iterable[float]) -> str:
    """
    >>> by((50, 4.6, 4.0))
    '50×4.6×4'
    """
    return "×".join(f"{side:.10g}".replace("nan", "?") for side in sides)


def check_format(found: int, known: int, what: object) -> None:
    if found > known:
        raise UserError(f"{what} has format {found}, and this voxmill reads up to {known}. Upgrade voxmill.")


def as_typed(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text if isinstance(value, str) else text.replace('"', "")
    return text if len(text) <= 60 else text[:57] + "..."
