"""Downloading inputs that are given by URL and checksum, and weights on the Hugging Face hub.

They are fetched while planning: their headers are checked like any other, and compute nodes need no network.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from voxmill.credentials import revealed, scrubbed
from voxmill.errors import UserError
from voxmill.pipeline.hashing import HashCache

HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def fetch(url: str, sha256: str, downloads: Path, hashes: HashCache) -> Path:
    """Return the file with that checksum: from `VOXMILL_DATA` or a folder in it, an earlier download, or the URL."""
    name = Path(unquote(urlsplit(url).path)).name or "download"
    sha256 = sha256.lower()
    kept = downloads / sha256[:16] / name
    data = Path(os.environ.get("VOXMILL_DATA", downloads))
    for file in [data / name, *(folder / name for folder in sorted(data.glob("*"))), kept]:
        if file.is_file() and hashes.sha256(file) == sha256:
            return file

    import pooch

    print(f"Downloading {url}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(revealed(url), f"sha256:{sha256}", name, kept.parent)
    except OSError as error:
        raise UserError(
            f"{url} could not be downloaded ({type(error).__name__}). Check the address and the network, "
            f"or put {name} in the folder that the variable VOXMILL_DATA names."
        ) from None
    except ValueError as error:
        raise UserError(f"{url}: {scrubbed(str(error))} Check `url` and `sha256`.") from None
    return kept


def fetch_from_hub(model: str) -> Path:
    """Return the file of a model's weights on the Hugging Face hub.

    A copy in the hub's local cache is taken without asking the hub, so that an update there retrains nothing.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        for name in HUB_FILES:
            cached = try_to_load_from_cache(model, name)
            if isinstance(cached, str):
                return Path(cached)
        print(f"Downloading {model} from the Hugging Face hub", file=sys.stderr)
        for name in HUB_FILES:
            with suppress(errors.RemoteEntryNotFoundError):
                return Path(hf_hub_download(model, name))
        cause = f"it has no {' or '.join(HUB_FILES)}"
    except Exception as error:
        cause = type(error).__name__
    raise UserError(
        f"{model} is no file here, and the Hugging Face hub did not give it ({cause}). "
        "Check the name and the network, or give a file of weights."
    )
