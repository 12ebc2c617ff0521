# Merged onto the fibsem example: a network at half the resolution, trained briefly and without warps.

model: {width: 16, depth: 2, stride: [2, 2, 2]}
training:
  iterations: 1000
  validate_every: 500
  snapshot_every: 1000
  augment: {rotate: 0, scale: 0, elastic: false, gamma: 0, noise: 0, blur: 0}
