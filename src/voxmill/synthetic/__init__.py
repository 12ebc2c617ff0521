"""Phantoms for the quick start and the tests."""
