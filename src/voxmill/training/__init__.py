"""The training loop, and the observers that do everything else."""
