# The toy telescope of events.yaml, learnt from its lists of hits by edge convolutions, without any bins.
#   snakemake --cores 2 --configfile config/examples/hits.yaml
# For your own events, write `files: data/*.h5` in place of `toy`, and remove `inputs` if their hits are in `x`.

name: hits

datasets:
  simulated: {split: train, toy: {events: 24000, seed: 1}}
  middle: {split: validation, toy: {events: 2000, seed: 2}}
  unseen: {split: test, toy: {events: 4000, seed: 3}}

task:
  kind: events
  inputs:
    hits: {columns: [pos_x, pos_y, pos_z, time, charge]}
  heads:
    topology: {kind: classes, column: is_track, classes: {track: 1, shower: 0}}
    energy: {kind: regression, column: energy, log: true, uncertainty: true}
    direction: {kind: direction, columns: [dir_x, dir_y, dir_z], uncertainty: true}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 1000
  validate_every: 100
