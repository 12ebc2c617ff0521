"""The limits of a derived batch. `autoconfig.py` keeps to them, and `estimates.py` reckons with them before that."""

# By the network's dimensions.
LEAST_BATCH = {2: 4, 3: 2}
MOST_SAMPLES = 64
# With the gpu preset, a step has at most this many voxels for each MiB of its budget. A network with a stride could
# hold many more, but the workers could not supply them.
GPU_VOXELS_PER_MIB = 1024
