"""Generation through a native plan, which runs a step's layers in one call."""
