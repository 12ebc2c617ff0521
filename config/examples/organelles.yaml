# Five classes in serial sections of the fly's nerve cord, one for each voxel.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/organelles.yaml
# config/README.md says where the data come from.

name: organelles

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

voxel_size: [50, 9.2, 9.2]

task:
  kind: one_hot
  classes:
    membrane: [0, 32, 64, 96, 128]
    glia: [159]
    mitochondria: [191]
    synapse: [223]
    cytoplasm: [255]

model: {width: 16, per_section: true}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 1200
  batch_size: 4
  patch: [1, 128, 128]
  optimizer: {lr: 1e-2}
  favour_rare: 0.5
  augment:
    rotate: 180
    elastic: true
    warp_share: 0.2
    # All sections are from one microscope. The defaults prepare a model for others, which costs about 0.01 of Dice here.
    scale: 0
    intensity_scale: 0.2
    intensity_shift: 0.2
    gamma: 0
    noise: 0
    blur: 0
    hot_pixels: 0
