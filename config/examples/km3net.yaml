# Atmospheric muons against neutrinos in KM3NeT, and their directions, from OrcaSong's lists of hits.
# With 83 events, it only shows the way.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/km3net.yaml
# config/README.md says where the data come from.

name: km3net

datasets:
  first: {split: train, files: $VOXMILL_DATA/events, region: {share: [0, 0.55]}}
  middle: {split: validation, files: $VOXMILL_DATA/events, region: {share: [0.55, 0.75]}}
  unseen: {split: test, files: $VOXMILL_DATA/events, region: {share: [0.75, 1]}}

task:
  kind: events
  inputs:
    hits: {speed: 0.225} # that of light in water, in m/ns
  weight: weight_w1
  heads:
    particle:
      kind: classes
      classes: {neutrino: "abs(particle_type) in [12, 14, 16]", muon: otherwise}
      class_weights: balanced # A neutrino weighs 30,000 times as much as a muon.
    direction: {kind: direction, columns: [dir_x, dir_y, dir_z], uncertainty: true}

model: {width: 8, features: 32}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  epochs: 100
  batch_size: 16
  augment: {rotate: z, mirror: x} # The few lines are not symmetric, but the light around them is.
  validate_every: 10
