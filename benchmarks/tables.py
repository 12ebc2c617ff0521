"""The figures of compare.py, as the manual shows them."""

import re
from statistics import mean

BETWEEN = re.compile(r"(<!-- compare.py -->\n).*?(<!-- /compare.py -->)", re.S)
ON_FIBSEM = {
    "fibsem": "voxmill, [`fibsem.yaml`](../config/examples/fibsem.yaml)",
    "brief": "voxmill, with [`brief.yaml`](../benchmarks/brief.yaml)",
    "plain": "a [plain torch script](../benchmarks/peers/plain.py)",
    "dacapo": "[DaCapo 0.3.5](../benchmarks/peers/with_dacapo.py)",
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


def rewrite(page, figures):
    text = "".join(f"\n{table(rows(figures))}\n" for rows in (peers, goals, examples)) + "\n"
    page.write_text(BETWEEN.sub(lambda found: found[1] + text + found[2], page.read_text("utf-8")), "utf-8")
    print(text)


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


def goals(figures):
    def average(name, figure):
        return mean(seeds(figures, name, figure) or [figures[name][figure]])

    def row(figure, goal, measured, is_met):
        return figure, goal, measured, "met" if is_met else "**missed**"

    def accuracy(figure, name, sign, bound, most):
        score, minutes = average(name, "score"), average(name, "cpu_seconds") / 60
        is_met = (score <= bound if sign == "≤" else score >= bound) and minutes <= most
        return row(figure, f"{sign} {bound:.2f} in {most} minutes", f"{score:.3f} in {minutes:.1f}", is_met)

    def rate(figure, name, least, more=""):
        return row(figure, f"≥ {least:.0%}", f"{figures[name]['rate']:.1%}{more}", figures[name]["rate"] >= least)

    yield "figure", "goal", "measured", ""
    yield accuracy("`fibsem`, test `voi`", "fibsem", "≤", 0.3, 15)
    share, voi = average("brief", "cpu_seconds") / average("plain", "cpu_seconds"), average("brief", "score")
    figure = "CPU time to a `voi` of 0.36, as a share of the plain script's"
    yield row(figure, "≤ 50%", f"{share:.0%}, for {voi:.3f}", share <= 0.5 and voi <= 0.36)
    yield accuracy("`nuclei`, test `ap50`", "nuclei", "≥", 0.84, 20)
    yield accuracy("`mitochondria`, test `dice`", "mitochondria", "≥", 0.92, 20)
    yield rate("a training step, against a bare loop", "step", 0.95, f", at {figures['step']['ms']:.0f} ms")
    yield rate("the same, with patches from a worker on the other core", "step-worker", 0.95)
    yield rate("the same, drawing and warping its patches on its one core", "step-drawing", 0.95)
    halo = f"; {figures['prediction']['halo']:.0%} of their input is halo"
    yield rate("prediction, against bare passes over its blocks", "prediction", 0.85, halo)
    yield rate("the same, with the far cheaper network of `brief.yaml`", "prediction-brief", 0.85)
    outside, whole = figures["demo"]["outside"], figures["demo"]["seconds"]
    yield row("`make demo` outside training and prediction", "< 45 s", f"{outside:.0f} s of {whole:.0f}", outside < 45)


def examples(figures):
    yield "example", "test scores", "minutes of CPU time"
    for name, scores in SCORES.items():
        for trial, label in ((name, f"`{name}`"), (f"{name}-minimal-config", f"`{name}`, minimal")):
            if own := figures.get(trial):
                shown = ", ".join(f"`{score}` {own['scores'][score]:.3f}" for score in scores)
                yield label, shown, f"{own['cpu_seconds'] / 60:.1f}"
