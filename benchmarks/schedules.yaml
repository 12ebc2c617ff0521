# The default schedule against one cycle, on three seeds. It is merged onto the fibsem example, without its test set:
#   snakemake --cores 2 --configfile config/examples/fibsem.yaml benchmarks/basic.yaml benchmarks/schedules.yaml

name: schedules
datasets:
  unseen: null
training: {iterations: 2000, threads: 1}
sweep:
  grid:
    training.schedule: [constant, cosine]
    training.seed: [0, 1, 2]
