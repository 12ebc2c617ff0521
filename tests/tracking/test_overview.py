"""Ranks, colours and descriptions in MLflow, and the messages of `voxmill ui`."""

import socket

import pytest
from stores import parent_run, runs_by_name, synced

from voxmill.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own
DESCRIPTION = "mlflow.note.content"


@pytest.mark.slow
def test_ranks_follow_the_leaderboard_and_the_users_colours_and_notes_stay(project):
    project.change(sweep={"grid": {"training.optimizer.lr": [1e-4]}}).run_stages()
    client = synced(project)
    former_best = project.leaderboard[0]["run"]
    client.set_tag(runs_by_name(client)[former_best].info.run_id, "mlflow.runColor", "#123456")
    parent = parent_run(client)
    assert former_best in parent.data.tags[DESCRIPTION]
    client.set_tag(parent.info.run_id, DESCRIPTION, f"{parent.data.tags[DESCRIPTION]}\n\nAsk Ada about this.")

    project.change(sweep={"grid": {"training.optimizer.lr": [0.01, 0.03]}}).run_stages()
    tags = {name: run.data.tags for name, run in runs_by_name(synced(project)).items()}
    best, second = (row["run"] for row in project.leaderboard)
    standings = [(tags[name].get("rank"), tags[name]["outcome"]) for name in (best, second, former_best)]
    assert standings == [("1", "best"), ("2", "scored"), (None, "not on the leaderboard")]
    assert [name for name in tags if "voxmill.best" in tags[name]] == [best]
    assert tags[former_best]["mlflow.runColor"] == "#123456"
    assert len({own["mlflow.runColor"] for own in tags.values()}) == 3
    description = parent_run(client).data.tags[DESCRIPTION]
    assert best in description
    assert former_best not in description
    assert description.endswith("Ask Ada about this.")


def test_a_port_that_cannot_be_had_is_refused_before_any_sync(finished):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SystemExit, match=f"Port {port} is taken.* Choose another with --port"):
            main(["ui", str(finished.config), "--port", str(port)])
    with pytest.raises(SystemExit, match="There is no port 70000"):
        main(["ui", str(finished.config), "--port", "70000"])
    assert not (finished.results / "mlflow.db").exists()
