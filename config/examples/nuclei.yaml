# Fluorescent nuclei in images of several sizes: a foreground and a distance, then a seeded watershed.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/nuclei.yaml
# config/README.md says where the data come from.

name: nuclei

datasets:
  first: {split: train, raw: $VOXMILL_DATA/nuclei/train/images, labels: $VOXMILL_DATA/nuclei/train/masks}
  middle: {split: validation, raw: $VOXMILL_DATA/nuclei/validation/images, labels: $VOXMILL_DATA/nuclei/validation/masks}
  unseen: {split: test, raw: $VOXMILL_DATA/nuclei/test/images, labels: $VOXMILL_DATA/nuclei/test/masks}

task:
  kind: hot_distance
  scale: 5

model: {width: 16}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 3000
  batch_size: 16
  patch: [64, 64]
  optimizer: {lr: 1e-2}
  favour_rare: 0.9 # nearly every patch is put around a nucleus
  validate_every: 250
  augment: {rotate: 180, scale: 0.3, warp_share: 0.2}

prediction: {mirrors: true}
