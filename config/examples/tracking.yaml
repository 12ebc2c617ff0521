# Nuclei that move and divide, to tracks: embeddings of short clips, clustered and linked.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/tracking.yaml
# config/README.md says where the data come from. The man_track.txt beside the labels tells that the files are frames.

name: tracking

datasets:
  early:
    split: train
    raw: $VOXMILL_DATA/cells-over-time/01
    labels: $VOXMILL_DATA/cells-over-time/01_GT/TRA
    region: {t: [0, 35]}
  middle:
    split: validation
    raw: $VOXMILL_DATA/cells-over-time/01
    labels: $VOXMILL_DATA/cells-over-time/01_GT/TRA
    region: {t: [35, 45]}
  unseen:
    split: test
    raw: $VOXMILL_DATA/cells-over-time/01
    labels: $VOXMILL_DATA/cells-over-time/01_GT/TRA
    region: {t: [45, 65]}

task:
  kind: embedding

model: {kind: resnet18, depth: 2, width: 16}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 1000
  batch_size: 3
  patch: [2, 128, 128]
  optimizer: {lr: 1e-2}
  favour_rare: 0
  validate_every: 250

prediction: {export: ctc}
