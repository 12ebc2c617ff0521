"""`findings.json`: what scoring found on each dataset, in counts and in plain words.

Each kind of data words its own findings. The report and the terminal only grade and show them.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter

from voxmill.errors import check_format
from voxmill.files import read_json, write_json
from voxmill.metrics.scorer import Scores
from voxmill.pipeline.folders import ResultsFolder

FORMAT = 1


@dataclass(frozen=True)
class Finding:
    """How a result did on one class or head, or on all objects if there are no classes."""

    subject: str
    """The name of the class or the head, if there is one."""
    text: str
    score: str
    """The name of the score that says how good this is."""
    counts: Mapping[str, int | float]


@dataclass(frozen=True)
class DatasetFindings:
    """How a result did on one dataset."""

    findings: list[Finding]
    trivial: Scores
    """The scores of a result that ignores the data."""
    worst: list[str]
    """The names of the images, sections or events with most mistakes."""
    explanation: str = ""
    """What the words of the findings mean."""


@dataclass(frozen=True)
class Findings:
    """How a result did on each dataset that was scored."""

    element: str
    """What the data consist of: `pixel`, `voxel` or `event`."""
    datasets: dict[str, DatasetFindings]


def write_findings(folder: ResultsFolder, findings: Findings) -> None:
    """Write the findings beside the scores."""
    write_json(folder.findings_file, {"format": FORMAT} | asdict(findings))


def read_findings(folder: ResultsFolder) -> Findings:
    """Read a run's findings. Before it is scored, there are none."""
    if not folder.findings_file.exists():
        return Findings("voxel", {})
    stored = read_json(folder.findings_file)
    check_format(stored.pop("format"), FORMAT, folder.findings_file)
    return TypeAdapter(Findings).validate_python(stored)


def percent(part: float, whole: float = 1) -> str:
    """Return a share in per cent, which is never rounded to all or nothing.

    >>> percent(2, 3), percent(999, 1000), percent(1, 1000), percent(0, 5), percent(5, 5)
    ('67%', 'over 99%', 'under 1%', '0%', '100%')
    """
    share = part / whole
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def counted(count: int, singular: str, plural: str = "") -> str:
    """Return a count with the words that agree with it.

    >>> counted(1, "link"), counted(1200, "link"), counted(2, "was missed", "were missed")
    ('1 link', '1,200 links', '2 were missed')
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
