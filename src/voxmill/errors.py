"""Errors that the user can mend, and how they are worded. Each is shown as one message, without a traceback."""

import difflib
import json
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_LIBRARIES = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
LONGEST_VALUE_SHOWN = 60


class Interface:
    """How the user gave the settings, which decides how a message spells them. This class stands for a config file.

    The command line and the Python model each have a subclass, and apply it with `reported_through`.
    """

    has_config = True
    """Whether the user can be advised to change a setting of the experiment."""

    def format_key(self, key: str) -> str | None:
        """Return the name of what the user gave for a dotted config key, or `None` to leave the key out."""
        return key

    def format_setting(self, name: str, value: str = "") -> str:
        """Return what the user types to give one of a dataset's settings, such as `axes`."""
        return f"`{name}: {value}`" if value else f"`{name}`"

    def format_file(self, file: Path) -> str:
        """Return the name that the user knows an input file by."""
        return str(file)


CONFIG_FILE = Interface()
_interface = ContextVar("interface", default=CONFIG_FILE)


class ConfigKey(str):
    """A dotted key of the config, such as `training.patch`, as a subject of an error."""


class UserError(Exception):
    """An error whose message gives the cause and the way out.

    Args:
        message: The cause and the way out. After a key it starts in lower case.
        key: The dotted config key of the setting that is at fault, if one is.

    >>> error = UserError("this is missing. Add it.", key="task.kind")
    >>> error.key, str(error)
    ('task.kind', 'task.kind: this is missing. Add it.')
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        # The keys and files that the error is about, the outermost first.
        self.subjects: list[str] = [ConfigKey(key)] if key else []

    @property
    def key(self) -> str | None:
        """The outermost config key that the error is about."""
        return next((subject for subject in self.subjects if isinstance(subject, ConfigKey)), None)

    def format(self, interface: Interface) -> str:
        """Return the whole message, with its keys as that interface spells them."""
        names = [interface.format_key(name) if isinstance(name, ConfigKey) else name for name in self.subjects]
        return ": ".join([*filter(None, names), self.message])

    def __str__(self) -> str:
        """Return the whole message, as it reads for a config file."""
        return self.format(CONFIG_FILE)


class DamagedResult(UserError):
    """A file that voxmill wrote is gone, or does not hold what was written."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(
            f"{path} is missing or damaged, as after a purge of scratch space or a power cut. "
            "Give the same command again, and it is made anew."
        )
        self.path = Path(path)
        # A pickled exception is rebuilt from these.
        self.args = (path,)


class Interrupted(Exception):
    """A signal, of that number, has ended a job at a safe point."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def error_prefix(subject: object = None, *, key: str | None = None) -> Iterator[None]:
    """Add a config key, and then a file or other subject, in front of any `UserError` from within."""
    try:
        yield
    except DamagedResult:
        raise
    except UserError as error:
        prefixed = UserError(error.message, key)
        if subject is not None:
            prefixed.subjects.append(str(subject))
        prefixed.subjects += error.subjects
        raise prefixed from error.__cause__


@contextmanager
def reported_through(interface: Interface) -> Iterator[None]:
    """Spell the keys, settings and files in all messages from within as that interface does."""
    token = _interface.set(interface)
    try:
        yield
    except DamagedResult:
        raise
    except UserError as error:
        raise UserError(error.format(interface)) from None
    finally:
        _interface.reset(token)


def current_interface() -> Interface:
    """Return the interface that messages are worded for at present."""
    return _interface.get()


def mention(name: str, value: str = "") -> str:
    """Return a dataset's setting as the user would type it, for advice in a message.

    >>> mention("axes", "zyx"), mention("unit")
    ('`axes: zyx`', '`unit`')
    """
    return current_interface().format_setting(name, value)


@contextmanager
def wrap_user_errors(subject: str) -> Iterator[None]:
    """Turn what the user's own code raises into a `UserError`, with the last lines of their files that ran."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        lines = [f"\n  {Path(frame.filename).name}, line {frame.lineno}: {frame.line}" for frame in user_frames[-3:]]
        raise UserError(f"{subject} raised {type(error).__name__}: {str(error).strip()}{''.join(lines)}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a mistyped word, or all choices if none is near.

    >>> suggest("lables", ["raw", "labels"])
    'Did you mean "labels"?'
    """
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from: {', '.join(choices)}."


def format_shape(sides: Iterable[float]) -> str:
    """Return a shape or a voxel size as text, with a question mark for a side that is unknown.

    >>> format_shape((50, 4.6, 4.0))
    '50×4.6×4'
    """
    return "×".join(f"{side:.10g}".replace("nan", "?") for side in sides)


def format_value(value: object) -> str:
    """Return a value of the config about as the user typed it, cut short if it is long."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        text = text.replace('"', "")
    return text if len(text) <= LONGEST_VALUE_SHOWN else text[: LONGEST_VALUE_SHOWN - 3] + "..."


def check_format(stored: int, known: int, what: object) -> None:
    """Refuse a stored result whose format version is newer than this voxmill knows."""
    if stored > known:
        raise UserError(f"{what} has format {stored}, and this voxmill reads up to {known}. Upgrade voxmill.")
