"""Errors that the user can mend. They are shown as one message, without a traceback."""

import difflib
import json
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARIES = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")


class UserError(Exception):
    """The message names the key or file, the cause and the way out."""


class DamagedResult(UserError):
    """A file that voxmill wrote is gone, or does not hold what was written."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.path = Path(path)

    def __str__(self) -> str:
        return (
            f"{self.path} is missing or damaged, as after a purge of scratch space or a power cut. "
            "Give the same command again, and it is made anew."
        )


class Interrupted(Exception):
    """A signal has ended a job at a safe point."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def error_prefix(subject: object) -> Iterator[None]:
    """Put the key or file in front of any `UserError` from within."""
    try:
        yield
    except DamagedResult:
        raise
    except UserError as error:
        raise UserError(f"{subject}: {error}") from error.__cause__


@contextmanager
def wrap_user_errors(subject: str) -> Iterator[None]:
    """Around code that may be the user's: what it raises becomes a message, with the line in their file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        theirs = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARIES)]
        lines = "".join(f"\n  {Path(f.filename).name}, line {f.lineno}: {f.line}" for f in theirs[-3:])
        raise UserError(f"{subject} raised {type(error).__name__}: {str(error).strip()}{lines}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """
    >>> suggest("lables", ["raw", "labels"])
    'Did you mean "labels"?'
    """
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def format_shape(sides: Iterable[float]) -> str:
    """
    >>> format_shape((50, 4.6, 4.0))
    '50×4.6×4'
    """
    return "×".join(f"{side:.10g}".replace("nan", "?") for side in sides)


def check_format(found: int, known: int, what: object) -> None:
    if found > known:
        raise UserError(f"{what} has format {found}, and this voxmill reads up to {known}. Upgrade voxmill.")


def format_value(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text if isinstance(value, str) else text.replace('"', "")
    return text if len(text) <= 60 else text[:57] + "..."
