"""An experiment's YAML file: how it is read, its schema, and the messages for mistakes in it."""
