# The second stage, after pretrain.yaml: another head, optimizer and schedule, on a little new data.

name: finetune

datasets:
  little:
    split: train
    phantom: {shape: [64, 160], seed: 2}
  unseen:
    split: test
    phantom: {shape: [160, 160], seed: 1}

task: {kind: affinities} # four channels in place of eight, so the head starts anew, and the log says so

model: {kind: unet, width: 8, depth: 3}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  init_from: pretrain # that experiment's best run
  freeze: [down] # the encoder, with its statistics
  iterations: 150
  patch: [64, 64]
  optimizer: {kind: SGD, lr: 0.2, args: {momentum: 0.9}}
  schedule: cosine
  warmup: 10
  validate_every: 25
