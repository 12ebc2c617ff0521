"""The build system: plans, jobs, keys and markers. It knows no kind of data."""
