"""The `torch-cpuops` command.

Each subcommand has `add_arguments(parser)`, `run(args)` and its help as a docstring.
"""
