"""Each example has the keys and derived settings that it had. If they change, users' runs are trained anew."""

import hashlib
import json
import runpy
from pathlib import Path

import pytest

PINS = json.loads(Path(__file__).with_name("pins.json").read_text())
SCRIPT = runpy.run_path(Path(__file__).with_name("pins.py"))
# Their keys hold the weights of an earlier run, which depend on the processor.
FROM_WEIGHTS = {"finetune", "long_clips"}


def test_each_example_is_pinned():
    assert PINS.keys() == SCRIPT["EXAMPLES"].keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", PINS)
def test_an_example_plans_and_derives_what_it_did(name, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXMILL_DATA", str(real_data))
    pinned = SCRIPT["pin"](name, tmp_path)
    assert list(pinned["derived"].values()) == list(PINS[name]["runs"].values())
    if name not in FROM_WEIGHTS:
        assert hashlib.sha256(json.dumps(pinned["jobs"]).encode()).hexdigest()[:16] == PINS[name]["jobs"]
