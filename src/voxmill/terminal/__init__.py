"""What a call of the workflow shows on the terminal: the progress of its jobs, and its last lines."""
