"""From lists of HDF5 files and their headers to checked rows, and the jobs that work on those."""
