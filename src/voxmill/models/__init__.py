"""Networks, and how they are applied to volumes."""
