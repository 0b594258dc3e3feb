"""From what a model does to a native program."""

from .gates import Activation as Activation
from .gates import identify_fused as identify_fused
from .gates import identify_gated as identify_gated
from .gates import identify_gelu as identify_gelu
from .probes import NotEquivalent as NotEquivalent
from .probes import close as close
from .probes import failure_means as failure_means
from .probes import laboratory as laboratory
from .probes import noise as noise
from .probes import same_gradients as same_gradients
