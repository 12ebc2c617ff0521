# Tracks and showers in a toy neutrino telescope: their class, energy and direction, from two images of each.
#   snakemake --cores 2 --configfile config/examples/events.yaml
# For your own events, write `files: {xyz: data/xyz/*.h5, zt: data/zt/*.h5}` in place of `toy`.

name: events

datasets:
  simulated: {split: train, toy: {events: 24000, seed: 1}}
  middle: {split: validation, toy: {events: 2000, seed: 2}}
  unseen: {split: test, toy: {events: 4000, seed: 3}}

task:
  kind: events
  heads:
    topology: {kind: classes, column: is_track, classes: {track: 1, shower: 0}}
    energy: {kind: regression, column: energy, log: true, uncertainty: true}
    direction: {kind: direction, columns: [dir_x, dir_y, dir_z]}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 2000
  validate_every: 250
