"""From what a model does to a native program."""

from typing import Any

from .description import describe as describe
from .gates import Activation as Activation
from .gates import identify_fused as identify_fused
from .gates import identify_gated as identify_gated
from .gates import identify_gelu as identify_gelu
from .leaves import attend as attend
from .leaves import keep_state as keep_state
from .leaves import state as state
from .leaves import store as store
from .matcher import Stand as Stand
from .matcher import Table as Table
from .probes import FAR as FAR
from .probes import NotEquivalent as NotEquivalent
from .probes import close as close
from .probes import failure_means as failure_means
from .probes import laboratory as laboratory
from .probes import noise as noise
from .probes import same_gradients as same_gradients
from .program import KeyValues as KeyValues
from .program import Part as Part
from .program import Program as Program
from .program import States as States
from .program_op import run_program as run_program
from .reading import Bound as Bound
from .reading import Reading as Reading
from .recorder import Recorder as Recorder
from .seams import Seams as Seams
from .tape import CacheLayer as CacheLayer
from .tape import Region as Region
from .tape import at as at
from .tape import mapped as mapped
from .twins import shallow as shallow
from .twins import with_forwards as with_forwards
from .twins import without_hooks as without_hooks


def __getattr__(name: str) -> Any:
    """These take torch's compiler with them, which is slow to import."""
    if name == "explain":
        from .compiling.backend import explain

        return explain
    if name == "rewrite":
        from .compiling.exported import rewrite

        return rewrite
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
