"""Predictions to segmentations."""
