"""Train, compare and apply neural networks on scientific images."""
