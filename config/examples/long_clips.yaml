# The second stage: the encoder stays as short_clips left it, and the decoder learns clips of six frames.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/tracking.yaml config/examples/long_clips.yaml

name: long_clips

training:
  init_from: short_clips
  freeze: encoder
  iterations: 400
  batch_size: 2
  patch: [6, 128, 128]
  optimizer: {lr: 2e-3}
  augment: {frame_stride: [1, 2]}
