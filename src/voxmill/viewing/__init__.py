"""Showing results over their inputs, in napari and in neuroglancer."""
