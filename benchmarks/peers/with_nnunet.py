"""nnU-Net as it plans itself, trained on all labelled cases. Its learning rate falls over the time that it has.

with_nnunet.py SECONDS

Volumes get the configuration `3d_fullres`. Thick sections get `2d`, since a CPU can take no step of the other.
"""

import json
import os
import time
from pathlib import Path

import cases
import numpy as np
import SimpleITK
import torch

for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
    os.environ[variable] = str(Path(variable).resolve())
os.environ |= {"nnUNet_n_proc_DA": "1", "nnUNet_compile": "false"}
DATASET = "Dataset001_Contest"
THICK_FROM = 4


def write_dataset(voxel_size):
    folder = Path("nnUNet_raw", DATASET)
    images, labels = ([*cases.read("train", part), *cases.read("validation", part)] for part in ("images", "labels"))
    for part, arrays, suffix in (("imagesTr", images, "_0000"), ("labelsTr", map(np.uint8, labels), "")):
        (folder / part).mkdir(parents=True)
        for number, array in enumerate(arrays):
            image = SimpleITK.GetImageFromArray(array)
            image.SetSpacing(voxel_size[::-1])
            SimpleITK.WriteImage(image, folder / part / f"case{number:03}{suffix}.nii.gz")
    classes = {"background": 0} | {f"class{value}": value for value in range(1, int(max(map(np.max, labels))) + 1)}
    description = {"channel_names": {"0": "raw"}, "labels": classes, "numTraining": len(images)}
    (folder / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))


def main():
    # nnU-Net reads its variables when it is imported.
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.manual_seed(0)
    cpu = torch.device("cpu")
    voxel_size = cases.VOXEL_SIZES["train"]
    configuration = "2d" if voxel_size[0] >= THICK_FROM * voxel_size[-1] else "3d_fullres"
    write_dataset(voxel_size)
    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=[configuration], num_processes=[1])

    # Without workers, its augmentation counts as this process's time. Planning needs the number above 0.
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    trainer = get_trainer_from_args(DATASET, configuration, "all", device=cpu)
    trainer.on_train_start()
    trainer.network.train()
    steps = 0
    started = time.process_time()
    while (seconds := time.process_time() - started) < cases.SECONDS:
        trainer.lr_scheduler.step(trainer.num_epochs * seconds / cases.SECONDS)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()

    predictor = nnUNetPredictor(device=cpu, perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, ["all"])

    def segment(image, size):
        return predictor.predict_single_npy_array(np.float32(image[None]), {"spacing": size})

    cases.finish(segment, steps, seconds)


if __name__ == "__main__":
    main()
