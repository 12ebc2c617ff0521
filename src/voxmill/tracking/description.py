"""The Markdown that describes an experiment and its sweep in MLflow: which run is the best, and where the report is."""

from typing import Any

from mlflow.entities import Run

from voxmill.metrics.scorer import cost
from voxmill.pipeline.sweep import as_text
from voxmill.tracking.logged_models import MODEL_TAG
from voxmill.tracking.metrics import TEST_PREFIX, VALIDATION_PREFIX
from voxmill.tracking.text import markdown_code

DESCRIPTION_TAG = "mlflow.note.content"
END_OF_DESCRIPTION = "*voxmill rewrites the text above. Write your own notes below this line.*"


def summary(best: Run | None, swept: dict[str, Any], holder: Run | None) -> str:
    """Return Markdown that names the best run, with its swept settings and scores, and links to the report.

    Args:
        best: The best run, if one has been scored.
        swept: Its swept settings.
        holder: The run that has the report among its artifacts, if there is a report.
    """
    # Above the table of runs, the UI shows only the first line.
    headline = "No run is the best yet."
    if best:
        headline = f"The best run is [{markdown_code(best.info.run_name)}]({_page(best)})."
    if holder:
        headline += f" [Open the report]({_page(holder)}/artifacts/report.html)."
    if holder and holder is not best:
        headline += f" The report belongs to the run [{markdown_code(holder.info.run_name)}]({_page(holder)})."
    return f"{headline}\n\n{' '.join(_details(best, swept))}" if best else headline


def _details(best: Run, swept: dict[str, Any]) -> list[str]:
    sentences = []
    if swept:
        settings = (markdown_code(f"{name}: {as_text(value)}") for name, value in swept.items())
        sentences.append(f"The best run has {', '.join(settings)}.")
    for name, value in sorted(best.data.metrics.items(), reverse=True):
        if name.startswith(VALIDATION_PREFIX):
            better = "lower" if cost(name.removeprefix(VALIDATION_PREFIX), 1) > 0 else "higher"
            sentences.append(f"The runs are ranked by {markdown_code(name)}, where {better} is better.")
        if name.startswith((VALIDATION_PREFIX, TEST_PREFIX)):
            sentences.append(f"Its {markdown_code(name)} is {value:.3g}.")
    if MODEL_TAG in best.data.tags:
        uri = best.data.tags[MODEL_TAG]
        page = f"#/experiments/{best.info.experiment_id}/models/{uri.removeprefix('models:/')}"
        sentences.append(f"Its model is [{markdown_code(uri)}]({page}).")
    return sentences


def _page(run: Run) -> str:
    return f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"


def with_users_notes(text: str, description: str) -> str:
    """Return a description that has this text in place of voxmill's earlier one, and keeps what the user has written.

    >>> first = with_users_notes("A is best.", "")
    >>> with_users_notes("B is best.", first + " Mine.") == with_users_notes("B is best.", "Mine.")
    True
    """
    notes = description.rpartition(END_OF_DESCRIPTION)[2].strip()
    return f"{text}\n\n{END_OF_DESCRIPTION}\n\n{notes}".strip()
