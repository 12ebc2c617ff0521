"""A result is named by what made it."""

import hashlib
import json
from typing import Any

# Raise a stage's version when the same settings and inputs give another result, as after a changed default.
# `auto` is the version of the rules that derive settings for events, and `auto on images` of those for images.
VERSIONS = {
    "prepare": 1,
    "statistics": 6,
    "sums": 1,
    "centre": 1,
    "configure": 1,
    "targets": 2,
    "preview": 1,
    "train": 3,
    "promote": 1,
    "snapshots": 1,
    "predict": 1,
    "tune": 2,
    "segment": 1,
    "export": 1,
    "tabulate": 1,
    "score": 1,
    "report": 1,
    "auto": 2,
    "auto on images": 3,
    "phantom": 1,
    "toy": 1,
}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def key(stage: str, *depends_on: Any) -> str:
    return digest(stage, VERSIONS[stage], *depends_on)
