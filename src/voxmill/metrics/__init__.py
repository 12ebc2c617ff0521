"""Scores of segmentations, tracks and predictions for events."""
