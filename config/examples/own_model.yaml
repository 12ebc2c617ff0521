# A model, a loss and an optimizer from a file of your own, on generated tissue. From the root of the clone:
#   snakemake --cores 2 --configfile config/examples/own_model.yaml

name: own_model

datasets:
  tissue:
    split: train
    phantom: {shape: [256, 320], seed: 0}
  unseen:
    split: test
    phantom: {shape: [160, 160], seed: 1}

task: {kind: affinities}

model:
  kind: config/examples/own_model.py:ValidNet
  args: {width: 16, dropout: 0.05} # in_channels and out_channels follow from the data and the task

loss:
  kind: config/examples/own_model.py:TwoTasks # its parameters name the arrays and outputs that it gets
  args: {share: 0.1}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 400
  patch: [64, 64] # the input; the output is 48×48
  batch_size: 4
  optimizer:
    kind: config/examples/own_model.py:decay_only_kernels
    lr: 1e-2
    args: {decay: 0.01}
  snapshot_activations: [restored, model.body.1]
  snapshot_gradients: [model.body.1]
