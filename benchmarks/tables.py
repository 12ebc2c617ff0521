"""The figures of compare.py, as the manual shows them."""

from statistics import mean

ON_FIBSEM = {
    "fibsem": "voxmill, [`fibsem.yaml`](../../config/examples/fibsem.yaml)",
    "brief": "voxmill, with [`brief.yaml`](../../benchmarks/brief.yaml)",
    "plain": "a [plain torch script](../../benchmarks/peers/plain.py)",
    "dacapo": "[DaCapo 0.3.5](../../benchmarks/peers/with_dacapo.py)",
}
SCORES = {
    "fibsem": ["voi"],
    "nuclei": ["ap50", "ap50_by_image", "map"],
    "mitochondria": ["dice"],
    "organelles": ["dice", "dice/membrane", "dice/glia", "dice/mitochondria", "dice/synapse", "dice/cytoplasm"],
    "nuclei_embedding": ["ap50"],
    "embryos": ["ap50"],
    "hippocampus": ["dice"],
    "tracking": ["tra", "seg", "det", "division_f1"],
    "events": ["accuracy/topology", "interval_68/energy", "coverage_68/energy", "angular_error/direction"],
    "km3net": ["roc_auc/particle", "accuracy/particle"],
}
MINIMAL = ("fibsem", "nuclei", "mitochondria")


def rewrite(page, figures, makers=None):
    """Replace each table in the page, between the comments with the name of the function that makes its rows."""
    text = page.read_text("utf-8")
    for rows in makers or (examples, peers, overheads):
        name = rows.__name__
        before, _, rest = text.partition(f"<!-- {name} -->")
        _, _, after = rest.partition(f"<!-- /{name} -->")
        text = f"{before}<!-- {name} -->\n\n{table(rows(figures))}\n\n<!-- /{name} -->{after}"
        print(table(rows(figures)))
    page.write_text(text, "utf-8")


def table(rows):
    header, *rest = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rest])


def seeds(figures, name, figure):
    return [own[figure] for trial, own in figures.items() if trial.rpartition("-")[0] == name]


def peers(figures):
    yield "on `fibsem`", "test `voi` of each seed", "mean", "minutes of CPU time"
    for name, label in ON_FIBSEM.items():
        scores, minutes = seeds(figures, name, "score"), mean(seeds(figures, name, "cpu_seconds")) / 60
        yield label, ", ".join(f"{score:.3f}" for score in scores), f"{mean(scores):.3f}", f"{minutes:.1f}"


def overheads(figures):
    def rate(name):
        return f"{figures[name]['rate']:.0%}"

    yield "on one CPU thread", "rate, against torch alone"
    yield "a training step, with its batch at hand", rate("step")
    yield "the same, with patches from a worker on another core", rate("step-worker")
    yield "the same, drawing and augmenting its own patches", rate("step-drawing")
    yield "prediction", rate("prediction")
    yield "prediction with the far cheaper network of `brief.yaml`", rate("prediction-brief")


def examples(figures):
    yield "example", "test scores", "minutes of CPU time"
    for name, scores in SCORES.items():
        for trial, label in ((name, f"`{name}`"), (f"{name}-minimal-config", f"`{name}`, minimal")):
            if own := figures.get(trial):
                shown = ", ".join(f"`{score}` {own['scores'][score]:.3f}" for score in scores)
                yield label, shown, f"{own['cpu_seconds'] / 60:.1f}"
