"""Decoders, which make segmentations and tracks of predictions."""
