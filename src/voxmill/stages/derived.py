"""What `configure` has found, for the user and for later jobs."""

import json
import logging
from pathlib import Path
from typing import Any

from voxmill.config.dotted import value_of
from voxmill.files import write_json
from voxmill.settings import Derived
from voxmill.stages.work import FORMAT, Work

log = logging.getLogger(__name__)


def write_configuration(work: Work, result: Path, derived: dict[str, Derived], **facts: Any) -> None:
    for name, found in derived.items():
        if value_of(work.run.settings, name) is None:
            log.info("%s is %s: %s.", name, json.dumps(found.value), found.reason)
    write_json(result, {"format": FORMAT, **facts, "derived": {name: own._asdict() for name, own in derived.items()}})
