"""Batches for the trainer. Each is a pure function of its seed and iteration."""
