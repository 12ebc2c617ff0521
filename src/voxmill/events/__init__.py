"""All that is particular to detector events, from their config to their scores."""
