# Atmospheric muons against neutrinos in KM3NeT, from OrcaSong's lists of hits. With 83 events, it only shows the way.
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
    zt:
      bins:
        pos_z: {range: [20, 200], count: 18}
        time: {range: [-250, 1000], count: 25}
  heads:
    particle: {kind: classes, column: particle_type, classes: {muon: 81, neutrino: [-16, -14, -12, 12, 14, 16]}}

model: {width: 8, features: 32, dropout: 0.2}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 150
  batch_size: 16
  validate_every: 10
