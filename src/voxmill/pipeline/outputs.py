"""Checking and delivering the output of `voxmill predict`.

With --overwrite it replaces voxmill's own results there, and nothing else.
"""

import fnmatch
import re
import uuid
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import zarr

from voxmill.errors import UserError
from voxmill.files import files_in, flush, flush_all, remove_atomically
from voxmill.io.completeness import METADATA_FILES, is_array, read_metadata, scales_of
from voxmill.pipeline.delivery import move_into

CHALLENGE_MASK = re.compile(r"mask\d+\.tif")
ONLY_ITS_OWN = "and --overwrite replaces only its own results. Name another output."


def check_output(output: Path, patterns: Iterable[str], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse an output that would change the input, or that exists and may not be overwritten.

    `patterns` are the paths that were given, and `inputs` the files that they stand for.
    """
    target = output.resolve()
    for given in (Path(pattern).resolve() for pattern in patterns):
        is_read = target.suffix.lower() != ".csv" and given == target.parent
        if is_read or (not given.exists() and fnmatch.fnmatchcase(str(target), str(given))):
            raise UserError(f"{output} would change the input, as one more of its files. Name a place outside it.")
    for file in inputs:
        if target.is_relative_to(file.resolve()) or file.resolve().is_relative_to(target):
            raise UserError(f"{output} would change the input {file}. Name another output.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists. Name another output, or give --overwrite.")


def check_form(output: Path, is_folder: bool) -> None:
    """Refuse to put a file in place of a folder, or a folder in place of a file."""
    if output.exists() and output.is_dir() != is_folder:
        present, wanted = ("file", "folder") if is_folder else ("folder", "file")
        raise UserError(f"{output} is a {present}, and this result is a {wanted}. Name another output, or delete it.")


def check_zarr(output: Path, images: Sequence[str], zarr_format: int) -> None:
    """Refuse a Zarr in which those images cannot be written without harm to something else."""
    for image in (output / name for name in images):
        if image.exists() and not scales_of(image):
            raise UserError(f"{image} was not written by voxmill, {ONLY_ITS_OWN}")
    for group in _groups(output, images):
        if group.is_file() or is_array(group):
            raise UserError(f"{group} is an array or file that voxmill did not write, {ONLY_ITS_OWN}")
    present = read_metadata(output).get("zarr_format", zarr_format)
    if present != zarr_format and not _holds_only(output, images):
        raise UserError(f"{output} holds other data, in Zarr's format {present}. Give --zarr-format {present}.")


def clear_zarr(output: Path, images: Sequence[str]) -> None:
    """Remove the earlier versions of those images, and the whole Zarr if it holds nothing else.

    An image in which a viewer has saved something stays until it is replaced.
    """
    if output.exists() and _holds_only(output, images):
        remove_atomically(output)
    for image in (output / name for name in images):
        if image.exists() and {entry.name for entry in image.iterdir()} <= {*scales_of(image), *METADATA_FILES}:
            remove_atomically(image)


def deliver_zarr(draft: Path, output: Path, images: Sequence[str]) -> None:
    """Move those images of a draft into a Zarr that `check_zarr` has passed."""
    flush_all(draft)
    if not output.exists():
        move_into(draft, output)
        return
    for group in _groups(output, images):
        if not read_metadata(group):
            for name in METADATA_FILES:
                file = draft / group.relative_to(output) / name
                if file.exists():
                    move_into(file, group / name)
    for name in images:
        _replace_image(draft / name, output / name)
    if read_metadata(output).get("consolidated_metadata") or (output / ".zmetadata").exists():
        # Readers would go on seeing the earlier images' shapes.
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(output)


def deliver_files(draft: Path, output: Path) -> None:
    """Move a file, or a folder's files, into place. Other files in that folder stay."""
    flush_all(draft)
    # The masks of an earlier, longer video would pass for further frames of this one.
    for tracks in draft.rglob("res_track.txt"):
        for mask in (output / tracks.parent.relative_to(draft)).glob("mask*.tif"):
            if CHALLENGE_MASK.fullmatch(mask.name):
                mask.unlink()
    move_into(draft, output)


def _groups(output: Path, images: Sequence[str]) -> list[Path]:
    """Return the groups around those images, the outermost first."""
    return sorted({output / group for name in images for group in Path(name).parents})


def _holds_only(output: Path, images: Sequence[str]) -> bool:
    """Tell whether a Zarr has nothing but those images as voxmill wrote them, and the groups around them."""
    scales = {output / name / scale for name in images for scale in scales_of(output / name)}
    attributes = {group: read_metadata(group).get("attributes", {}) for group in _groups(output, images)}
    groups = {group for group, group_attributes in attributes.items() if group_attributes.keys() == {"voxmill"}}
    described = groups | {output / name for name in images}
    return all(
        (file.name in METADATA_FILES and file.parent in described) or not scales.isdisjoint(file.parents)
        for file in files_in(output)
    )


def _replace_image(draft: Path, image: Path) -> None:
    """Put a draft in an image's place. What a viewer has saved within the image, such as labels, stays there."""
    if not image.exists():
        move_into(draft, image)
        return
    written = {*scales_of(image), *METADATA_FILES}
    # The earlier image gets a visible name, so that after a crash the user finds what was in it.
    earlier = image.rename(image.with_name(f"{image.name}.replaced-{uuid.uuid4().hex[:8]}"))
    move_into(draft, image)
    for entry in earlier.iterdir():
        if entry.name not in written:
            entry.rename(image / entry.name)
    flush(image)
    remove_atomically(earlier)
