"""The gated delta rule: the linear attention of Qwen3.5, and Kimi Delta Attention."""

from .functions import delta_net_step, gated_delta_rule, gated_delta_rule_update
from .layers import GatedDeltaRule

__all__ = ["GatedDeltaRule", "delta_net_step", "gated_delta_rule", "gated_delta_rule_update"]

# For the packages above this one.
from .step_composite import delta_net_step as step_from_ops  # noqa: F401
