"""The images of a collection by name, and which mask belongs to which."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from voxmill.errors import UserError
from voxmill.volumes.readers.listing import stem

Words = tuple[str | int, ...]


def item_names(files: Sequence[Path]) -> dict[str, Path]:
    """Their stems, after the names of any folders that tell them apart.

    >>> list(item_names([Path("a/1/image.tif"), Path("a/2/image.tif")])), list(item_names([Path("a/b.ome.tif")]))
    (['1', '2'], ['b'])
    """
    parts = _without_common([(*file.parent.parts, stem(file)) for file in files], lambda part: True)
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
    """By the same name, or else by what is left without the words that all names on one side begin or end with.

    >>> pair({"t01": Path("a"), "t02": Path("b")}, {"mask_2": Path("d"), "mask_1": Path("c")})
    {'t01': PosixPath('c'), 't02': PosixPath('d')}
    """
    if len(images) == len(others) == 1:
        return dict(zip(images, others.values()))
    attempts = [{name: others[name] for name in images if name in others}]
    for is_droppable in (lambda word: False, lambda word: isinstance(word, str), lambda word: True):
        ours, theirs = (_without_common(list(map(_words, side)), is_droppable) for side in (images, others))
        for keys in (ours, list(map(_words, images))):
            files = dict(zip(theirs, others.values()))
            if len(set(keys)) == len(images) and len(files) == len(others):
                attempts.append({name: files[key] for name, key in zip(images, keys) if key in files})
    best = max(attempts, key=len)
    if lonely := [file for name, file in images.items() if name not in best]:
        more = f" and {len(lonely) - 1} more" if len(lonely) > 1 else ""
        raise UserError(
            f"it has no file for {lonely[0]}{more}; its own are named like {next(iter(others.values())).name}. "
            "Add what is missing, or give `raw` a pattern that leaves such images out."
        )
    return best


def _words(name: str) -> Words:
    return tuple(int(word) if word.isdecimal() else word for word in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _without_common(names: Iterable[Words], is_droppable: Callable[[str | int], bool]) -> list[Words]:
    names = list(names)
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, names)) > 1 and len({name[end] for name in names}) == 1 and is_droppable(names[0][end]):
            names = [name[rest] for name in names]
    return names
