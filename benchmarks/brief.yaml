# Merged onto the fibsem example: a narrower network, trained briefly and without warps.

model: {width: 16}
training: {iterations: 1000, validate_every: 500, snapshot_every: 1000, augment: null}
