"""Masking passwords and tokens in URLs as a config is read, so that nothing that is written can hold them.

The process that read the config remembers what it masked. It is the one that downloads, and that starts the process
that talks to MLflow.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from voxmill.errors import UserError

MASK = "***"
MASKED = re.compile(r"\*{3}\d*")
URL = re.compile(r"[a-zA-Z][\w+.-]*://[^\s'\"]*")
# A database's password may hold any character, and a web address's path may hold an @.
WEB_LOGIN = re.compile(r"(?<=://)[^/?#]+(?=@)")
DATABASE_LOGIN = re.compile(r"(?<=://)[^/:@]*(:.*)?(?=@)")
QUERY_VALUE = re.compile(r"([?&])([^=&]*=)?([^&]+)")
HARMLESS_KEYS = ("charset=", "dl=", "download=", "driver=", "format=", "raw=", "sslmode=", "timeout=")

_originals: dict[str, str] = {}
"""The URLs that were masked in this process, by their masked forms."""
_secrets: set[str] = set()
"""The passwords and tokens that were masked in this process."""


def masked_settings(settings: Any) -> Any:
    """Return settings with each URL masked, except in `args`: the user's own code needs those as they are."""
    if isinstance(settings, Mapping):
        return {
            key: value if "args" in str(key).split(".") else masked_settings(value) for key, value in settings.items()
        }
    if isinstance(settings, list):
        return list(map(masked_settings, settings))
    return masked(settings) if isinstance(settings, str) and URL.match(settings) else settings


def masked(url: str) -> str:
    """Return a URL without its login and the values of its query. Two that differ only in those get a number.

    >>> masked("postgresql://me:p/w@host/runs"), masked("https://host/a@1.tif?download=1&token=abc")
    ('postgresql://***@host/runs', 'https://host/a@1.tif?download=1&token=***')
    """
    for number in range(1, len(_originals) + 2):
        result = _with_mask(url, MASK if number == 1 else f"{MASK}{number}")
        if result == url or _originals.setdefault(result, url) == url:
            break
    return result


def revealed(url: str) -> str:
    """Return the URL that a masked one stands for."""
    if url in _originals:
        return _originals[url]
    if MASK in url:
        raise UserError(f"{url} has {MASK} in place of a password or token, as in a run's config.yaml. Put that back.")
    return url


def scrubbed(text: str) -> str:
    """Return a library's message, or a command line, without any password or token."""
    for result, original in _originals.items():
        text = text.replace(original, result)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return URL.sub(lambda url: _with_mask(url[0], MASK), text)


def _with_mask(url: str, mask: str) -> str:
    """Return a URL with `mask` in place of its login and its query's values, and remember those as secrets."""

    def hide(secret: str) -> str:
        if MASKED.fullmatch(secret):
            return secret
        # A short secret would match all over a message.
        _secrets.update(form for form in (secret, unquote(secret)) if len(form) > 3)
        return mask

    def hide_login(login: re.Match) -> str:
        hide(login[0].partition(":")[2])
        return hide(login[0])

    def hide_value(pair: re.Match) -> str:
        separator, key, value = pair.groups("")
        return separator + key + (value if key in HARMLESS_KEYS else hide(value))

    login = WEB_LOGIN if url.lower().startswith(("http", "ftp", "sftp")) else DATABASE_LOGIN
    address, mark, query = login.sub(hide_login, url, count=1).partition("?")
    return address + QUERY_VALUE.sub(hide_value, mark + query)
