"""`voxmill predict` on a folder of 500 small images, against the bare network, each in a process with all cores.

The bare network gets the very tensors that voxmill gives it, one by one, and nothing is read, decoded or written. The
images are copies of those in the folder IMAGES. Start-up is taken as the time for a folder of two images.

.venv/bin/python benchmarks/many_images.py MODEL IMAGES
"""

import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from jobs import measure, measure_command

COUNT = 500
ROUNDS = 3


def bare_network(model, folder):
    """Print the seconds of the passes alone. The images' sizes come from their headers."""
    from voxmill.cpu_tuning import tune_for_cpu

    tune_for_cpu()
    import numpy as np
    import torch
    from PIL import Image

    import voxmill

    loaded = voxmill.load(model, device="cpu")
    network = loaded._predictor.model.model
    sizes = [Image.open(file).size[::-1] for file in sorted(Path(folder).iterdir())]
    tensors = []
    with network.register_forward_pre_hook(lambda module, inputs: tensors.append(inputs[0])):
        for size in set(sizes):
            loaded.predict(np.random.default_rng(0).random(size), output="prediction")
    by_size = dict(zip(set(sizes), tensors, strict=True))
    started = time.perf_counter()
    with torch.inference_mode():
        for size in sizes:
            network(by_size[size])
    Path(folder).with_name("seconds").write_text(str(time.perf_counter() - started))


def main(model, images, folder):
    for name, count in {"many": COUNT, "two": 2}.items():
        (folder / name).mkdir()
        for number, file in zip(range(count), itertools.cycle(sorted(images.iterdir()))):
            shutil.copyfile(file, folder / name / f"{number}{file.suffix}")

    def command(name):
        arguments = ("predict", model, folder / name, folder / f"{name}.tif", "--overwrite", "--device", "cpu")
        return measure("from voxmill.cli import main; main()", *arguments).seconds

    rounds = []
    for _ in range(ROUNDS):
        whole_process = measure_command(sys.executable, __file__, model, folder / "many", "bare").seconds
        rounds.append((float((folder / "seconds").read_text()), whole_process, command("many"), command("two")))
    passes, bare, ours, start_up = map(statistics.median, zip(*rounds))
    print(
        f"On {len(os.sched_getaffinity(0))} cores, the bare passes take {passes:.1f} s, in a process of {bare:.1f} s."
    )
    print(f"voxmill predict takes {ours:.1f} s, of which {start_up:.1f} s are start-up.")
    print(f"Its rate is {bare / ours:.0%} of the bare process's, and {passes / ours:.0%} of that of the passes alone.")


if __name__ == "__main__":
    if sys.argv[3:] == ["bare"]:
        bare_network(*sys.argv[1:3])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
