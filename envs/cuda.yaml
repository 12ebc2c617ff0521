# What jobs import, for `--software-deployment-method conda`. They take voxmill itself from where Snakemake runs.
channels:
  - conda-forge
dependencies:
  - python >=3.11,<3.14
  - pytorch-gpu >=2.10
  - cachetools >=5.3
  - h5py >=3.11
  - imagecodecs >=2024.6
  - jinja2 >=3.1
  - matplotlib-base >=3.9
  - nibabel >=5.2
  - numba >=0.61
  - numpy >=2
  - pandas >=2.2
  - pillow >=10.1
  - psutil >=5.9
  - pydantic >=2.11,<3
  - pyyaml >=6
  - safetensors >=0.4
  - scikit-image >=0.25
  - scipy >=1.14
  - threadpoolctl >=3.5
  - tifffile >=2025.5.21
  - zarr >=3.1,<4
  - pip
  - pip:
      - mrcfile >=1.5
      - mwatershed >=0.6
