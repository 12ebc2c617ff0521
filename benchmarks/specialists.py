"""voxmill's minimal configs beside StarDist, Cellpose and nnU-Net, each trained from scratch for the same CPU time.

VOXMILL_DATA=… make specialists

On each data set, voxmill goes first. Each peer may then train for as long as voxmill took from its files to its
report. Every trial is a process on one thread, and keeps its figures in the folder. So a second call does only those
that are missing. Once all are there, the table in the manual's benchmarks is rewritten.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tables
from contests import CONTESTS, DATA
from jobs import ONE_THREAD, run_workflow

from voxmill.files import read_json, write_json
from voxmill.metrics.instances import DENSE, OBJECTS
from voxmill.metrics.scorer import Scorer
from voxmill.project import ROOT

HERE = Path(__file__).resolve().parent
FOLDERS = ("hippocampus", "embryos", "nuclei", "vnc", "fibsem", "fibsem-250")
TOOLS = {"voxmill": "voxmill", "stardist": "StarDist", "cellpose": "Cellpose", "nnunet": "nnU-Net"}


def write_cases(splits, tested):
    """Write what a tool gets into data/: images, labels for all but the tested splits, and the voxel sizes."""
    for name, split in splits.items():
        for number, case in enumerate(split.cases):
            for part, values in zip(("images",) if name in tested else ("images", "labels"), case):
                Path("data", name, part).mkdir(parents=True, exist_ok=True)
                np.save(f"data/{name}/{part}/{number:03}.npy", values)
    sizes = {name: split.voxel_size for name, split in splits.items()}
    write_json(Path("data/splits.json"), {"tested": tested, "voxel_sizes": sizes})


def run_voxmill(contest, splits, tested, iterations):
    """Train, and segment the tested splits into found/. Return the steps and the CPU time up to the report."""
    import voxmill

    datasets = {}
    for name in splits.keys() - set(tested):
        size = splits[name].voxel_size
        images = "" if splits[name].cases[1:] else "000.npy"
        labels = {"path": f"data/{name}/labels/{images}"} | (contest.labels if name == "train" else {})
        datasets[name] = {"split": name, "raw": f"data/{name}/images/{images}", "labels": labels}
        datasets[name] |= {"voxel_size": size, "axes": "zyx"[-len(size) :]}
    training = {"device": "cpu"} | ({"iterations": iterations} if iterations else {})
    spent, rows = run_workflow({"name": "contest", "datasets": datasets, "training": training} | contest.config)
    model = voxmill.load("results/contest/model", device="cpu")
    for name in tested:
        Path("found", name).mkdir(parents=True)
        for number, (image, _) in enumerate(splits[name].cases):
            np.save(f"found/{name}/{number:03}.npy", model.predict(image, voxel_size=splits[name].voxel_size))
    steps = sum(int(row["iterations"]) for row in rows if not row["run"].startswith("ensemble"))
    return {"steps": steps, "cpu_seconds": spent.cpu_seconds}


def run_peer(tool, python, seconds):
    subprocess.run([python, HERE / f"peers/with_{tool}.py", str(seconds)], check=True)
    return read_json(Path("spent.json"))


def score(name, pairs):
    """Return Dice as the mean over cases and classes, as nnU-Net reports it. The others are pooled over the cases."""
    if name == "dice":
        masks = [(truth == value, found == value) for truth, found in pairs for value in np.unique(truth)[1:]]
        return float(np.mean([2 * (truth & found).sum() / (truth.sum() + found.sum()) for truth, found in masks]))
    scorer = Scorer([OBJECTS if name == "ap50" else DENSE], [""], (1,) * pairs[0][0].ndim)
    for truth, found in pairs:
        scorer.add({"": truth}, {"": found}, np.ones(truth.shape, bool))
    return scorer.scores()[name]


def run_trial(name, tool, options):
    """Train one tool on one data set, from nothing, and write its figures."""
    contest = CONTESTS[name]
    splits = contest.read()
    if options.without_test:
        like = splits.get("validation") or splits["train"]
        splits = {own: splits[own] for own in ("train", "validation") if own in splits}
        splits["test"] = like._replace(cases=like.cases[:2])
    tested = [own for own in splits if own not in ("train", "validation")]
    folder = options.folder / name / tool
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        write_cases(splits, tested)
        if tool == "voxmill":
            figures = run_voxmill(contest, splits, tested, options.iterations)
        else:
            figures = run_peer(tool, options.python, read_json(figures_file(options, name, "voxmill"))["cpu_seconds"])
        figures["scores"] = {}
        for own in tested:
            found = [np.load(file) for file in sorted(Path("found", own).iterdir())]
            pairs = [(truth, result) for (_, truth), result in zip(splits[own].cases, found, strict=True)]
            figures["scores"][own] = score(contest.score, pairs)
    write_json(figures_file(options, name, tool), figures)


def figures_file(options, name, tool):
    return options.folder / name / f"{tool}.json"


def run_contest(name, options):
    """Start each trial of a data set that has no figures yet, and return the figures of all by tool."""
    figures = {}
    for tool in ("voxmill", *CONTESTS[name].peers):
        file = figures_file(options, name, tool)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.with_suffix(".log").open("w") as log:
                command = [sys.executable, *sys.argv, "--trial", name, tool]
                if subprocess.run(command, env=os.environ | ONE_THREAD, stdout=log, stderr=log).returncode:
                    sys.exit(f"{tool} failed on {name}: see {log.name}.")
        print(f"{tool} is done on {name}.", flush=True)
        figures[tool] = read_json(file)
    return figures


def specialists(figures):
    yield "data", "tool", "test score", "steps", "minutes of CPU time"
    for name, by_tool in figures.items():
        contest = CONTESTS[name]
        for tool, own in by_tool.items():
            first, *others = own["scores"].items()
            shown = f"`{contest.score}` {first[1]:.3f}" + "".join(f"; on `{n}`, {value:.3f}" for n, value in others)
            title = contest.title if tool == "voxmill" else ""
            yield title, TOOLS[tool], shown, f"{own['steps']:,}", f"{own['cpu_seconds'] / 60:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, help="do only these data sets")
    parser.add_argument("--cores", type=int, default=2, help="data sets side by side")
    parser.add_argument("--folder", type=Path, default=ROOT / "results/specialists")
    parser.add_argument("--python", type=Path, default=ROOT / ".specialists/bin/python", help="the peers' Python")
    parser.add_argument("--iterations", type=int, help="cut voxmill short, and so the peers, to try the scripts")
    parser.add_argument("--without-test", action="store_true", help="score two cases that are no test data")
    parser.add_argument("--trial", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.python = options.python.absolute()
    is_rehearsal = bool(options.iterations or options.without_test)
    options.folder = options.folder.resolve() / ("rehearsal" if is_rehearsal else "")
    if missing := [name for name in FOLDERS if not (DATA / name).is_dir()]:
        sys.exit(f"VOXMILL_DATA must name a folder with {', '.join(missing)}: see config/README.md.")
    if options.trial:
        run_trial(*options.trial, options)
        sys.exit()
    names = options.only or list(CONTESTS)
    with ThreadPoolExecutor(options.cores) as pool:
        found = dict(zip(names, pool.map(lambda name: run_contest(name, options), names)))
    if options.only or is_rehearsal:
        print(tables.table(specialists(found)))
    else:
        tables.rewrite(ROOT / "docs/reference/benchmarks.md", found, [specialists])
