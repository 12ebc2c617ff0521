"""Users' HDF5 files of detector events, read in place."""
