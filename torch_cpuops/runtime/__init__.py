"""Runs requests on a model's plan: caches, the prefix cache, one sampler and one engine."""

from .rooms import Rooms

__all__ = ["Rooms"]
