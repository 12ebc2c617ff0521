# Fluorescent nuclei in images of several sizes, as clusters of embeddings.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/nuclei_embedding.yaml
# config/README.md says where the data come from.

name: nuclei_embedding

datasets:
  first: {split: train, raw: $VOXMILL_DATA/nuclei/train/images, labels: $VOXMILL_DATA/nuclei/train/masks}
  middle: {split: validation, raw: $VOXMILL_DATA/nuclei/validation/images, labels: $VOXMILL_DATA/nuclei/validation/masks}
  unseen: {split: test, raw: $VOXMILL_DATA/nuclei/test/images, labels: $VOXMILL_DATA/nuclei/test/masks}

task:
  kind: embedding

model: {width: 16}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 1200
  batch_size: 8
  patch: [96, 96]
  optimizer: {lr: 1e-2}
  favour_rare: 0.5
  augment: {rotate: 180, scale: 0.3, warp_share: 0.2}
