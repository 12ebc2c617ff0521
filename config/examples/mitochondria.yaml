# Mitochondria in serial sections of the fly's nerve cord, by their region and their signed distance.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/mitochondria.yaml
# config/README.md says where the data come from.

name: mitochondria

datasets:
  first:
    split: train
    region: {z: [0, 14]}
    <<: &vnc
      raw: $VOXMILL_DATA/vnc/raw
      labels: $VOXMILL_DATA/vnc/labels
      voxel_size: [50, 4.6, 4.6]
      unit: nm
  middle: {<<: *vnc, split: validation, region: {z: [14, 16]}}
  unseen: {<<: *vnc, split: test, region: {z: [16, 20]}}

voxel_size: [50, 18.4, 18.4] # a quarter of the resolution suffices

task:
  kind: hot_distance
  classes: {mitochondria: [191]}
  scale: 30
  decoder: {min_size: [0, 25, 100, 200]}

model: {width: 16, per_section: true}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 2000
  batch_size: 4
  patch: [1, 128, 128]
  optimizer: {lr: 1e-2}
  favour_rare: 0.3
  augment: {rotate: 180, scale: 0.15, elastic: true, warp_share: 0.2}

prediction: {mirrors: true}
