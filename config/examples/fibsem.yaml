# Neurons in FIB-SEM of the fly medulla, proofread by Janelia FlyEM and published with gala (BSD 3-clause).
#   snakemake --cores 2 --configfile config/examples/fibsem.yaml
# The four files (2 MB) are downloaded, unless they lie in the folder that VOXMILL_DATA names, or one below it.

name: fibsem

datasets:
  medulla:
    split: train # its last fifth is held back for validation
    raw:
      url: https://raw.githubusercontent.com/janelia-flyem/gala/db73a1c84d8a99975a2a8fb68660a83d8889ab1e/tests/example-data/train-image.h5
      sha256: 28b281e87bfa11a75048d4cfb8b4096d29db0c7f8d6d692711c3170f10bf636f
    labels:
      url: https://raw.githubusercontent.com/janelia-flyem/gala/db73a1c84d8a99975a2a8fb68660a83d8889ab1e/tests/example-data/train-gt.lzf.h5
      sha256: 79ea64d6a3fd5a0a900f1d23d76753d4a36d87d8a2880a3bb4f437269a3e4043
    voxel_size: [10, 10, 10]
    unit: nm
  unseen:
    split: test
    raw:
      url: https://raw.githubusercontent.com/janelia-flyem/gala/db73a1c84d8a99975a2a8fb68660a83d8889ab1e/tests/example-data/test-image.h5
      sha256: fc5198ad73f5c950727e8da805631bc27fb597f96a8aa1eb1cfab17f1f695a50
    labels:
      url: https://raw.githubusercontent.com/janelia-flyem/gala/db73a1c84d8a99975a2a8fb68660a83d8889ab1e/tests/example-data/test-gt.lzf.h5
      sha256: a4ce069d5314ebfe327e2598e144eb8800fb0462b1c674a0c0b909fdf9a2ad8d
    voxel_size: [10, 10, 10]
    unit: nm

task:
  kind: affinities
  offsets: [[1, 0, 0], [0, 1, 0], [0, 0, 1], [4, 0, 0], [0, 4, 0], [0, 0, 4]]
  # The validation slab is too thin to choose among many. These did best with half of the volume held back.
  decoder: {merge: [0.25, 0.2, 0.3], min_size: 300}

model: {width: 8}

training:
  preset: cpu # as it was tuned and scored, also where there is a GPU
  iterations: 3000
  batch_size: 2
  patch: [32, 32, 32]
  optimizer: {lr: 1e-2}
  validate_every: 250
  augment: {rotate: 180, scale: 0.2, elastic: true, gamma: 0.3, noise: 0.2}

prediction: {mirrors: true}
