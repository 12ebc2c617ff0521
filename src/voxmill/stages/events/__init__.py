"""The stages that are particular to detector events."""
