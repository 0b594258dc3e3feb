"""A file for each kind of module that any model may have.

Its `recognise` checks a module by running it. That gives the `Shortcut` for one of its methods,
or `None` for a module of another kind, or raises `NotEquivalent`.
"""

from . import activations, gated_projection, linear, mlp, norms

RECOGNISERS = (
    linear.recognise,
    norms.recognise,
    activations.recognise,
    mlp.recognise,
    gated_projection.recognise,
)
