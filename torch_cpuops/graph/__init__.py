"""From what a model does to a native program."""
