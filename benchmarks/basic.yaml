# Merged onto the fibsem example: the usual recipe, on which halving, blocks and schedules are measured.

task: {lsds: {sigma: 80}, decoder: mutex}
training:
  iterations: 3000
  optimizer: {kind: AdamW, lr: 3e-3}
  validate_every: 100
  augment: {rotate: 0, scale: 0, elastic: false, gamma: 0, noise: 0, blur: 0}
prediction: null
