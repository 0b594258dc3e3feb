"""Subcommands. Each has `add_arguments(parser)`, `run(args)` and its help as a docstring."""
