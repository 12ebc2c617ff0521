# Nuclei of mouse embryos in 3D, with no setting but the data and the task. One test set is from another microscope.
#   VOXMILL_DATA=... snakemake --cores 2 --configfile config/examples/embryos.yaml
# config/README.md says where the data come from.

name: embryos

datasets:
  first:
    split: train
    raw: $VOXMILL_DATA/embryos/train/images
    labels: $VOXMILL_DATA/embryos/train/masks
    <<: &voxels {voxel_size: [1.75, 0.8, 0.8], unit: um}
  middle:
    split: validation
    raw: $VOXMILL_DATA/embryos/validation/images
    labels: $VOXMILL_DATA/embryos/validation/masks
    <<: *voxels
  unseen:
    split: test
    raw: $VOXMILL_DATA/embryos/test/images
    labels: $VOXMILL_DATA/embryos/test/masks
    <<: *voxels
  other_microscope:
    split: test
    raw: $VOXMILL_DATA/embryos/other-microscope/images
    labels: $VOXMILL_DATA/embryos/other-microscope/masks
    voxel_size: [2.0, 0.8, 0.8]
    unit: um

task: {kind: hot_distance}

training:
  preset: cpu # as it was scored; without this, a GPU gets a larger network and trains for longer
