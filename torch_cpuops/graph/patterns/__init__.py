"""A file for each kind of step. Structure nominates a part of a recording, and values decide."""

from .arithmetic import match_arithmetic
from .attention import match_attention, match_store
from .clamp import match_clamp
from .curves import Curve as Curve
from .curves import find_curves as find_curves
from .curves import find_gated as find_gated
from .curves import match_curve, match_gated
from .delta_net import match_delta_net
from .experts import match_experts
from .norm import NORM_CALLS as NORM_CALLS
from .norm import REDUCTIONS as REDUCTIONS
from .norm import find_norms as find_norms
from .norm import match_norm
from .products import match_embedding, match_product
from .rotary import match_rotary

# The first that takes a value has it, so those that span more calls come first.
ROW_PATTERNS = (
    *(match_product, match_rotary, match_norm),
    *(match_curve, match_clamp, match_gated, match_arithmetic),
)
PATTERNS = (
    *(match_embedding, match_experts, match_store, match_attention, match_delta_net),
    *ROW_PATTERNS,
)
