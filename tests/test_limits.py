"""Input past a limit is refused quickly, and a disk that is full or read-only gives one message or none."""

import struct
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from projects import call

from voxmill.cli import main


def write_png(file, side, colour, padding=0):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(100)) + bytes(padding))
    Path(file).write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))


def write_tiff(file):
    tifffile.imwrite(file, np.zeros((8, 8), np.uint8), metadata=None)
    with tifffile.TiffFile(file, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[tag].overwrite(10**6)


def write_nifti(file):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000, 30_000))
    Path(file).write_bytes(header.binaryblock + bytes(100))


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("grey.png", lambda file: write_png(file, 10**6, 0), "its header declares 1,000,000,000,000 bytes"),
        ("large.png", lambda file: write_png(file, 10**5, 0, 10**7), "limited to 2,147,483,648"),
        ("huge.tif", write_tiff, "its header declares"),
        ("huge.nii", write_nifti, "its header declares"),
    ],
)
def test_a_small_file_that_declares_a_huge_image_is_refused(project, name, write, cause):
    write(name)
    assert cause in project.change(datasets={"new": {"split": "predict", "raw": name, "voxel_size": [4, 4]}}).refusal()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("hot_distance", ["threshold", "prominence"]),
        ("affinities", ["merge", "prominence"]),
        ("embedding", ["foreground", "seediness"]),
    ],
)
def test_too_many_decoder_candidates_are_refused(project, kind, names):
    decoder = {name: [step / 200 for step in range(1, 200)] for name in names}
    said = project.change(task=None).change(task={"kind": kind, "decoder": decoder}).refusal()
    assert "task.decoder: the values of " in said
    assert "39,601 combinations, and the limit is 10,000" in said


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"x: " + b"[" * 5000 + b"]" * 5000, "limited to 24 levels"), ("name: a".encode("utf-16"), "reads only UTF-8")],
    ids=["deep", "utf-16"],
)
def test_a_config_that_snakemake_cannot_read_is_one_message(project, content, cause):
    project.config.write_bytes(content)
    done = project.snakemake("--dry-run", check=False)
    assert done.returncode == 1
    assert cause in done.stdout
    assert len(done.stdout.splitlines()) < 4


def test_results_that_cannot_be_written_can_be_looked_at(finished, monkeypatch, capsys):
    def refuse(path, *_, **__):
        raise OSError(30, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "write_text", refuse)
    for command in ("check", "status", "leaderboard"):
        main([command, str(finished.config)])
        assert finished.run.name in capsys.readouterr().out


FULL_DISK = """
import resource, signal, sys
from pathlib import Path
from voxmill.session import exit_with_message
from voxmill.io.export import write_hdf5

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for kib in range(1, 16, 2):
    resource.setrlimit(resource.RLIMIT_FSIZE, (kib * 1024, -1))
    try:
        with exit_with_message():
            write_hdf5(Path("out.h5"), {part: Path(sys.argv[1], part) for part in ("prediction", "segmentation")})
    except SystemExit as left:
        print(left)
"""


def test_an_hdf5_file_that_has_no_room_is_one_message(finished):
    before = set(Path().iterdir())
    done = call([sys.executable, "-c", FULL_DISK, finished.run / "predictions/unseen.zarr"], finished.folder)
    assert done.stdout.splitlines() == ["out.h5: File too large."] * 8
    assert set(Path().iterdir()) == before
