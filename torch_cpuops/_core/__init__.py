"""What every op family shares: the library, the choice of a kernel, and the checks.

It imports nothing here, so that `interrupts` can run before torch loads.
"""

__version__ = "0.3.0"
