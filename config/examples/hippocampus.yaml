# The front and the back of the hippocampus in MRI, with no setting but the data and the task.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/hippocampus.yaml
# config/README.md says where the data come from.

name: hippocampus

datasets:
  cases: {split: train, raw: $VOXMILL_DATA/hippocampus/train/images, labels: $VOXMILL_DATA/hippocampus/train/labels}
  unseen: {split: test, raw: $VOXMILL_DATA/hippocampus/test/images, labels: $VOXMILL_DATA/hippocampus/test/labels}

task:
  kind: one_hot
  classes: {anterior: [1], posterior: [2]}

training:
  preset: cpu # as it was scored; without this, a GPU gets a larger network and trains for longer
