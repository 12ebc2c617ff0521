"""Segmentations to numbers."""
