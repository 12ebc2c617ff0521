"""Reading a Zarr or an N5 in place from a web server or an object store.

Its metadata are mirrored to a local folder, where the usual readers make sense of them. The chunks stay where they are.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from voxmill.errors import UserError
from voxmill.files import atomic_write
from voxmill.io.formats import BY_ENDING, extension
from voxmill.io.lazy_arrays import LazyArray
from voxmill.volumes.box import Box

STORE_ENDINGS = (".zarr", ".n5")
METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", "attributes.json")
# A request for metadata is repeated this often, and one for a chunk for some minutes.
RETRIES_FOR_METADATA = 2
RETRIES_FOR_CHUNKS = 10
# Neighbouring blocks share the chunks of their context.
CACHE_BYTES = 2**28
# The voxels by which a store's content is known.
SAMPLES = 8


class Mirror(NamedTuple):
    """The metadata of a remote store, in a local folder."""

    url: str
    folder: Path
    array: str


def is_url(path: str) -> bool:
    """Return whether a path is an address."""
    return "://" in path


def check_url(url: str) -> None:
    """Refuse an address that cannot be read in place."""
    parts = urlsplit(url)
    path = Path(parts.path)
    is_in_store = any(part.lower().endswith(STORE_ENDINGS) for part in path.parts)
    if parts.scheme not in ("http", "https", "s3", "gs") or (extension(path) in BY_ENDING and not is_in_store):
        raise UserError(
            "only a Zarr or an N5 is read in place, by http, https, s3 or gs. Any other file is a download, which "
            "needs its checksum. In a config, write {url: ..., sha256: ...}."
        )
    if parts.query or "@" in parts.netloc:
        raise UserError(
            "the address of a store that is read in place can have no login or query, since it is stored with the "
            "results. For S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and write s3://BUCKET/PATH."
        )


def mirror_metadata(url: str, downloads: Path) -> Mirror:
    """Copy the metadata on the way to the array at an address, or to the finest scale of the image there."""
    parts = urlsplit(url)
    path = PurePosixPath(parts.path.strip("/")).parts
    depth = next((place + 1 for place, part in enumerate(path) if part.lower().endswith(STORE_ENDINGS)), len(path))
    root = "/".join([f"{parts.scheme}://{parts.netloc}", *path[:depth]])
    array = unquote("/".join(path[depth:]))
    store = _tensorstore().KvStore.open(_place(root), context=_context(RETRIES_FOR_METADATA)).result()
    faults: list[str] = []
    contents = _fetch(store, array, faults)
    if contents or not faults:
        contents |= _fetch(store, _finest_scale(array, contents), faults)
    if not any(b'"shape"' in content or b'"dimensions"' in content for content in contents.values()):
        if faults and not contents:
            raise UserError(f"{url} cannot be read ({faults[0]}). Check the address, the network and your access.")
        raise UserError(
            f"there is no array or image at {url}. A server's folders are not searched, so give the whole address, as "
            f"in {root}/raw."
        )
    ending = ".n5" if any(name.endswith("attributes.json") for name in contents) else ".zarr"
    folder = downloads / hashlib.sha256(root.encode()).hexdigest()[:16] / f"metadata{ending}"
    _save(folder, contents)
    return Mirror(root, folder, array)


def _finest_scale(group: str, contents: dict[str, bytes]) -> str:
    """Return the path of the first scale that a group's OME-Zarr metadata list, or else that of Paintera's."""
    for name in ("zarr.json", ".zattrs"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            metadata = json.loads(contents[PurePosixPath(group, name).as_posix()])
            attributes = metadata.get("attributes", metadata)
            scale = attributes.get("ome", attributes)["multiscales"][0]["datasets"][0]["path"]
            return PurePosixPath(group, scale).as_posix()
    return PurePosixPath(group, "s0").as_posix()


def _fetch(store: Any, node: str, faults: list[str]) -> dict[str, bytes]:
    """Return the metadata of a node and of the groups above it, by their paths, and add to the list of faults."""
    path = PurePosixPath(node)
    if path.is_absolute() or ".." in path.parts:
        raise UserError(f'the path "{node}" leads out of its store. Give the address of the array itself.')
    names = [(group / name).as_posix() for group in (path, *path.parents) for name in METADATA]
    contents = {}
    for name, request in [(name, store.read(name)) for name in names]:
        try:
            if (answer := request.result()).state == "value":
                contents[name] = answer.value
        except (ValueError, OSError) as error:
            # Some servers deny access to what they do not have.
            faults.append(_cause(error))
    return contents


def _save(folder: Path, contents: dict[str, bytes]) -> None:
    """Write the files that differ. The others keep their times, which say that the input has not changed."""
    for name, content in contents.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != content:
            with atomic_write(folder / name) as partial:
                partial.write_bytes(content)


class RemoteArray(LazyArray):
    """An array of a remote store. That of an N5 has its axes reversed, as a local one has."""

    def __init__(self, store_url: str, array: str) -> None:
        self.url = f"{store_url}/{array}".removesuffix("/")
        place = _place(store_url)
        place["path"] += f"{array}/".removeprefix("/")
        try:
            self.store = (
                _tensorstore().open({"driver": "auto", "kvstore": place}, read=True, context=_context()).result()
            )
        except (ValueError, OSError) as error:
            raise self._unreadable(error) from None
        if self.store.spec().to_json()["driver"] == "n5":
            self.store = self.store.T
        super().__init__(self.store.shape, self.store.dtype.numpy_dtype)

    def read(self, box: Box) -> np.ndarray:
        """Fetch the chunks that a box reaches."""
        try:
            return self.store[box.index].read().result()
        except (ValueError, OSError) as error:
            raise self._unreadable(error) from None

    def fingerprint(self) -> str:
        """Return a hash of the address and of the values at a few fixed places."""
        running = hashlib.sha256(self.url.encode())
        for corner in np.random.default_rng(0).integers(self.shape, size=(SAMPLES, len(self.shape))).tolist():
            running.update(self.read(Box.of([8] * len(corner)).shift(corner) & Box.of(self.shape)).tobytes())
        return running.hexdigest()

    def _unreadable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.url} cannot be read ({_cause(error)}). Check the network and your access, on this machine too."
        )


def _cause(error: Exception) -> str:
    """Return tensorstore's message without its details in brackets."""
    return re.split(r" \[\w[\w ]*=", str(error))[0][:300]


def _place(url: str) -> dict[str, str]:
    """Return tensorstore's description of the folder at an address."""
    parts = urlsplit(url)
    path = f"{unquote(parts.path)}/".lstrip("/")
    if parts.scheme.startswith("http"):
        return {"driver": "http", "base_url": f"{parts.scheme}://{parts.netloc}", "path": f"/{path}"}
    place = {"driver": "s3" if parts.scheme == "s3" else "gcs", "bucket": parts.netloc, "path": path}
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return place | {"endpoint": endpoint.rstrip("/")} if endpoint and parts.scheme == "s3" else place


def _context(retries: int = RETRIES_FOR_CHUNKS) -> Any:
    repeated = {f"{driver}_request_retries": {"max_retries": retries} for driver in ("http", "s3", "gcs")}
    return _tensorstore().Context({"cache_pool": {"total_bytes_limit": CACHE_BYTES}} | repeated)


def _tensorstore() -> Any:
    try:
        import tensorstore
    except ModuleNotFoundError:
        raise UserError(
            "reading from a server needs the package tensorstore, of voxmill's extra `remote`. "
            "Run `pip install tensorstore`."
        ) from None
    return tensorstore
