"""Stores a tiny project of each kind of data, as this voxmill leaves them. Call it when a format gets a new version.

PYTHONPATH=tests .venv/bin/python tests/stored/make.py NAME

Archives that are there stay as they are: test_releases.py opens them all.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import detectors
from projects import Project

# Pictures are large, and are drawn again. Plans, logs and remembered hashes name the machine's paths.
LEFT_OUT = (
    "*.png",
    "*.html",
    "*.log",
    "*.lock",
    "lock",
    "plans/*",
    "locks/*",
    "identities.json",
    "model/*",
    "model/*/*",
)

if __name__ == "__main__":
    path = Path(__file__).with_name(f"{sys.argv[1]}.zip")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        Project.create(Path(folder, "images")).change(model={"width": 2}).run_stages()
        detectors.create(Path(folder, "events")).run_stages()
        for file in sorted(Path(folder).rglob("*")):
            if file.is_file() and not any(map(file.match, LEFT_OUT)):
                assert folder.encode() not in file.read_bytes(), file
                archive.write(file, file.relative_to(folder))
