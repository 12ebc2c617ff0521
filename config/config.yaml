# yaml-language-server: $schema=schema.json
# The quick start: two learning rates on generated tissue. For your own data, replace each `phantom` with
#   raw: data/image.tif
#   labels: data/labels.h5/cells
# and run `voxmill check` on this file.

name: demo

datasets:
  tissue:
    split: train # its last fifth is held back for validation
    phantom: {shape: [48, 80, 120], seed: 0}
    voxel_size: [10, 10, 10]
    unit: nm
  unseen:
    split: test
    phantom: {shape: [32, 64, 96], seed: 1}
    voxel_size: [10, 10, 10]
    unit: nm

task:
  kind: affinities
  lsds: {sigma: 40}

model: {kind: unet, width: 8}

training:
  preset: cpu # so that the demo is quick; for your own data on a GPU, remove `model` and `training`
  iterations: 300
  patch: [24, 24, 24]
  threads: 1 # so that the runs train side by side; for one run, or beside a GPU, remove this
  validate_every: 50
  score_every: 100
  checkpoint_every: 100
  snapshot_every: 100

sweep:
  grid:
    training.optimizer.lr: [3e-3, 1e-2]
