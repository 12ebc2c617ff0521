"""Naming the items of a collection, and pairing each image with its labels and its other channels by their names."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from voxmill.errors import UserError
from voxmill.io.folders import Listing, Member, stem

Words = tuple[str | int, ...]
"""A name as its words and numbers, or a path as its parts."""


def item_names(listing: Listing) -> list[str]:
    """Return a name for each image: its file's stem, with any folders and names within the file that tell it apart.

    >>> from pathlib import Path
    >>> item_names(Listing((Path("a/1/image.tif"), Path("a/2/image.tif")), "", many=True))
    ['1', '2']
    >>> item_names(Listing((Path("plate.zarr"),) * 2, "", many=True, arrays=("A/1/0", "B/1/0")))
    ['A_1_0', 'B_1_0']
    """
    stems = [stem(file).removesuffix(listing.name_ending) for file in listing.files]
    paths: list[Words] = [(*file.parent.parts, own) for file, own in zip(listing.files, stems)]
    stems_suffice = len({own.casefold() for own in stems}) == len(set(listing.files))
    parts: list[Words] = [(own,) for own in stems] if stems_suffice else _without_common(paths, [0, -1], _is_any)
    if listing.arrays:
        within: list[Words] = [tuple(filter(None, array.split("/"))) for array in listing.arrays]
        # A word that all have, as in */raw, says what the arrays are. A number may be that of a well or a field.
        within = _without_common(within, [0, -1], lambda part: str(part).isalpha() and len(str(part)) > 1)
        parts = within if len(set(listing.files)) == 1 else [(*own, *more) for own, more in zip(parts, within)]
    names: dict[str, Member] = {}
    for member, telling_parts in zip(listing.members, parts):
        # Zarr keeps such names for itself.
        name = re.sub(r"^__|^zarr\.json$|\\|^\.", "-", "_".join(map(str, telling_parts)))
        if other := names.get(name):
            raise UserError(f"{other} and {member} have the same name. Give a pattern that matches only one of them.")
        names[name] = member
    return list(names)


def pair(images: list[str], others: list[str], of_channels: bool = False) -> dict[str, str]:
    """Return the other name for each image that has one, by the strictest rule that pairs any.

    A looser rule must not find a mask for an image that lacks its own. `of_channels` says that the images have a file
    for each channel, whose names may hold that channel's number.

    >>> pair(["t01", "t02"], ["mask_2", "mask_1"])
    {'t01': 'mask_1', 't02': 'mask_2'}
    """
    if len(images) == len(others) == 1:
        return dict(zip(images, others))
    paired: dict[str, str] = {}
    for image_keys, other_keys in _rules(images, others, of_channels):
        by_key = dict(zip(other_keys, others))
        if len(set(image_keys)) == len(images) and len(by_key) == len(others):
            paired = paired or {name: by_key[key] for name, key in zip(images, image_keys) if key in by_key}
    return paired


def pair_with_images_in_files(images: dict[str, Member], others: list[str]) -> dict[str, str]:
    """Pair the positions or scenes within files as `pair` does, with other names that may have the file's too.

    voxmill numbers them from 0, and the microscopes' programs from 1. Either will do, if the names show which it is.
    """

    def paired_from(first: int) -> dict[str, str]:
        def renumbered(name: str, array: str) -> str:
            return name.removesuffix(array) + str(int(array) + first) if array.isdecimal() else name

        short = {renumbered(item, array): item for item, (_, array) in images.items()}
        full = {renumbered(f"{stem(file)} {array}", array): item for item, (file, array) in images.items()}
        by_rule = (
            {names[name]: theirs[other] for name, other in pair(list(names), list(theirs)).items()}
            for names, theirs in itertools.product((short, full), (as_they_are, without_last_word))
        )
        return max(by_rule, key=len)

    as_they_are = {other: other for other in others}
    # That word says what the number counts, as in run1_scene2.
    without_last_word = {re.sub(r"[^\W\d_]+(?=[\W_]*\d+\D*$)", " ", other): other for other in others}
    from_zero = paired_from(0)
    from_one = paired_from(1)
    if from_zero != from_one and len(from_zero) == len(from_one):
        file = images[next(iter(from_zero))].file
        raise UserError(
            f"its numbers do not show whether they count the images in {file} from 0 or from 1. Add labels for the "
            f"first or the last, or give each its own dataset, with a `raw` such as {file / '0'} for the first."
        )
    return max(from_zero, from_one, key=len)


def _rules(images: list[str], others: list[str], of_channels: bool) -> Iterator[tuple[Sequence, Sequence]]:
    """Yield the keys by which images and other files may be paired, from the strictest rule to the loosest.

    No rule passes over a number in a name, except that of a channel.
    """
    yield images, others
    image_words = list(map(_words, images))
    other_words = list(map(_words, others))
    yield image_words, other_words
    for ends in ([-1], [0], [0, -1]):
        yield image_words, _without_common(other_words, ends, _is_word)
    yield _without_common(image_words, [0, -1], _is_word), _without_common(other_words, [0, -1], _is_word)
    if of_channels:
        yield _without_common(image_words, [0, -1], _is_any), _without_common(other_words, [0, -1], _is_any)


def _words(name: str) -> Words:
    """Split a name into words and numbers. A channel's number at the end stays a part of its word.

    >>> _words("Plate07_ch2")
    ('plate', 7, 'ch2')
    """
    words = re.findall(r"(?<![^\W\d_])(?:channel|ch)\d(?!\d)$|\d+|[^\W\d_]+", name.casefold())
    return tuple(int(word) if word.isdecimal() else word for word in words)


def _is_word(part: str | int) -> bool:
    return isinstance(part, str)


def _is_any(part: str | int) -> bool:
    return True


def _without_common(names: list[Words], ends: Sequence[int], may_go: Callable[[str | int], bool]) -> list[Words]:
    """Strip the parts that all names have in common at those ends (0 or −1), as long as `may_go` allows it."""
    for end in ends:
        while min(map(len, names)) > 1 and len({name[end] for name in names}) == 1 and may_go(names[0][end]):
            names = [name[:-1] if end else name[1:] for name in names]
    return names
