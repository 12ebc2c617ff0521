"""File formats: reading the arrays of users, and writing results."""
