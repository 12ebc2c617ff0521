"""The images of a collection by name, and which mask belongs to which."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from voxmill.errors import UserError
from voxmill.volumes.readers.listing import stem

Words = tuple[str | int, ...]


def item_names(files: Sequence[Path]) -> dict[str, Path]:
    """Their stems, after the names of any folders that tell them apart.

    >>> list(item_names([Path("a/1/image.tif"), Path("a/2/image.tif")])), list(item_names([Path("a/b.ome.tif")]))
    (['1', '2'], ['b'])
    """
    parts = _without_common([(*file.parent.parts, stem(file)) for file in files], [0, -1], lambda part: True)
    stems_suffice = len({stem(file).casefold() for file in files}) == len(files)
    names: dict[str, Path] = {}
    for file, own in zip(files, parts):
        # Zarr keeps such names for itself.
        name = re.sub(r"^__|^zarr\.json$|\\", "-", stem(file) if stems_suffice else "_".join(map(str, own)))
        if other := names.get(name):
            raise UserError(f"{other} and {file} have the same name. Give a pattern that matches only one of them.")
        names[name] = file
    return names


def pair(images: dict[str, Path], others: dict[str, Path]) -> dict[str, Path]:
    """Return the other file of each image that has one, by the strictest rule that pairs any.

    A looser rule must not find a mask for an image that lacks its own.

    >>> pair({"t01": Path("a"), "t02": Path("b")}, {"mask_2": Path("d"), "mask_1": Path("c")})
    {'t01': PosixPath('c'), 't02': PosixPath('d')}
    """
    if len(images) == len(others) == 1:
        return dict(zip(images, others.values()))
    paired: dict[str, Path] = {}
    for ours, theirs in _rules(list(images), list(others)):
        files = dict(zip(theirs, others.values()))
        if len(set(ours)) == len(images) and len(files) == len(others):
            paired = paired or {name: files[key] for name, key in zip(images, ours) if key in files}
    return paired


def _rules(images: list[str], others: list[str]) -> Iterator[tuple[Sequence, Sequence]]:
    """What must be equal on the two sides, from strict to loose. A number is never passed over, but a channel's."""
    yield images, others
    ours, theirs = list(map(_words, images)), list(map(_words, others))
    yield ours, theirs
    for ends in ([-1], [0], [0, -1]):
        yield ours, _without_common(theirs, ends, _is_word)
    yield _without_common(ours, [0, -1], _is_word), _without_common(theirs, [0, -1], _is_word)


def _words(name: str) -> Words:
    """
    >>> _words("Plate07_ch2")
    ('plate', 7, 'ch2')
    """
    words = re.findall(r"(?<![^\W\d_])(?:channel|ch)\d(?!\d)$|\d+|[^\W\d_]+", name.casefold())
    return tuple(int(word) if word.isdecimal() else word for word in words)


def _is_word(part: str | int) -> bool:
    return isinstance(part, str)


def _without_common(names: list[Words], ends: Sequence[int], may_go: Callable[[str | int], bool]) -> list[Words]:
    for end in ends:
        while min(map(len, names)) > 1 and len({name[end] for name in names}) == 1 and may_go(names[0][end]):
            names = [name[:-1] if end else name[1:] for name in names]
    return names
