"""Keeping the latest files of many images open.

Each image of a collection is opened several times. To parse its file anew each time would take quadratic time.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmill.io.stored import wrap_read_errors

# An item's image, labels and mask may each lie in such a file.
FILES_KEPT = 4


@dataclass
class Container:
    """An open file, as its format's library has parsed it."""

    file: Any
    images: Mapping[str, Any]
    """What the reader needs to find each image again, by the image's name."""


@dataclass
class _Entry:
    container: Container
    closing: ExitStack
    users: int = 0


_open_files: dict[Hashable, _Entry] = {}


@contextmanager
def open_container(parse: Callable[..., Container], file: Path, *arguments: Hashable) -> Iterator[Container]:
    """Yield what `parse(stack, file, *arguments)` returns. What it puts on the stack is closed when that is dropped."""
    with ExitStack() as stack, wrap_read_errors(file):
        status = file.stat()
        key = (parse, file.resolve(), status.st_size, status.st_ctime_ns, arguments)
        entry = _open_files.pop(key, None) or _Entry(parse(stack, file, *arguments), stack.pop_all())
    _open_files[key] = entry
    entry.users += 1
    try:
        yield entry.container
    finally:
        entry.users -= 1
        recent = list(_open_files)[-FILES_KEPT:]
        for other_key, other in list(_open_files.items()):
            if not other.users and (other_key not in recent or len(other.container.images) < 2):
                _open_files.pop(other_key).closing.close()
