"""StarDist with the settings of its example notebooks, stopped when its time is up. Validation data set its thresholds.

with_stardist.py SECONDS
"""

import time

import cases
import numpy as np
import tensorflow as tf
from csbdeep.utils import normalize
from stardist import Rays_GoldenSpiral, calculate_extents, fill_label_holes
from stardist.models import Config2D, Config3D, StarDist2D, StarDist3D

random = np.random.default_rng(0)


class Deadline(tf.keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.started = time.process_time()
        self.steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        self.seconds = time.process_time() - self.started
        self.model.stop_training = self.seconds > cases.SECONDS


def normalised(image):
    return normalize(image, 1, 99.8)


def labelled(split):
    images = [normalised(image) for image in cases.read(split, "images")]
    return images, [fill_label_holes(labels.astype(np.int32)) for labels in cases.read(split, "labels")]


def augment(image, labels):
    """Turn and flip in the plane, and change the intensities, as the notebooks do. In 2D they also add noise."""
    order = [*range(image.ndim - 2), *random.permutation([image.ndim - 2, image.ndim - 1])]
    flipped = tuple(axis for axis in (-2, -1) if random.random() < 0.5)
    image, labels = (np.flip(array.transpose(order), flipped) for array in (image, labels))
    image = image * random.uniform(0.6, 2) + random.uniform(-0.2, 0.2)
    if image.ndim == 2:
        image = image + random.normal(0, random.uniform(0, 0.02), image.shape)
    return image, labels


def build(labels):
    if labels[0].ndim == 2:
        return StarDist2D(Config2D(n_rays=32, grid=(2, 2), train_tensorboard=False), "peer")
    extents = calculate_extents(labels)
    anisotropy = tuple(extents.max() / extents)
    config = Config3D(
        rays=Rays_GoldenSpiral(96, anisotropy=anisotropy),
        grid=tuple(1 if factor > 1.5 else 2 for factor in anisotropy),
        anisotropy=anisotropy,
        train_patch_size=(48, 96, 96),
        train_batch_size=2,
        train_tensorboard=False,
    )
    return StarDist3D(config, "peer")


def main():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.keras.utils.set_random_seed(0)
    training = labelled("train")
    validation = labelled("validation")
    model = build(training[1])
    model.prepare_for_training()
    deadline = Deadline()
    model.callbacks.append(deadline)
    model.train(*training, validation_data=validation, augmenter=augment)
    model.optimize_thresholds(*validation)
    cases.finish(lambda image, _: model.predict_instances(normalised(image))[0], deadline.steps, deadline.seconds)


if __name__ == "__main__":
    main()
