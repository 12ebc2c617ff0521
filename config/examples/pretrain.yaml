# The first of two stages: short edges and shape descriptors, on plenty of generated tissue.
#   snakemake --cores 2 --configfile config/examples/pretrain.yaml
#   snakemake --cores 2 --configfile config/examples/finetune.yaml

name: pretrain

datasets:
  plenty:
    split: train
    phantom: {shape: [384, 480], seed: 0}

task:
  kind: affinities
  offsets: [[1, 0], [0, 1]]
  lsds: {sigma: 4}

model: {kind: unet, width: 8, depth: 3}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 400
  patch: [64, 64]
