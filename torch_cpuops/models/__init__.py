"""`patch`, `quantize` and their reports, for any `nn.Module`.

`patch` walks a model with the `recognisers`, and `quantize` with the kinds of `packed`. A library
of models adds its own as an `Extension`. Users import from `torch_cpuops` and its `transformers`.
"""

from . import libraries  # noqa: F401
from .dequantizing import dequantize as dequantize
from .libraries.adapters import load_whole_adapter as load_whole_adapter
from .patching import EXTENSIONS as EXTENSIONS
from .patching import Extension as Extension
from .patching import fuse as fuse
from .patching import patch as patch
from .patching import require_module as require_module
from .patching import unpatch as unpatch
from .probing import is_stateless as is_stateless
from .probing import own_tensors as own_tensors
from .probing import stand_in as stand_in
from .probing import twin as twin
from .quantizing import check_each_matches as check_each_matches
from .quantizing import quantize as quantize
from .rebinding import globals_used as globals_used
from .rebinding import rebind as rebind
from .recognisers.curves import identify_curve as identify_curve
from .recognisers.linear import is_slow_in_torch as is_slow_in_torch
from .recognisers.mlp import GatedMLP as GatedMLP
from .recognisers.norms import KernelNorm as KernelNorm
from .replacement import Replacement as Replacement
from .replacement import install as install
from .replacement import installed as installed
from .replacement import is_overridden as is_overridden
from .report import Entry as Entry
from .report import Report as Report
from .sequence_groups import PackedRow as PackedRow
from .shortcut import Shortcut as Shortcut
from .stored.checkpoint import Checkpoint as Checkpoint
from .stored.checkpoint import listed as listed
from .stored.folder import is_free_for_a_model as is_free_for_a_model
from .stored.folder import replacing_model_in as replacing_model_in
from .stored.layers import StoredLayers as StoredLayers
from .stored.manifest import METHOD as METHOD
from .stored.manifest import PACKED_KEY as PACKED_KEY
from .stored.manifest import VERSION as VERSION
from .stored.manifest import Manifest as Manifest
from .stored.manifest import check_version as check_version
from .stored.manifest import manifest_of as manifest_of
from .stored.manifest import matrix_name as matrix_name
from .stored.manifest import needs_manifest as needs_manifest
from .stored.manifest import stored_metadata as stored_metadata
from .stored.manifest import stored_tensors as stored_tensors
from .value_heads import TiledLinear as TiledLinear
from .value_heads import TileValueHeads as TileValueHeads
from .value_heads import grouped_order as grouped_order
from .value_heads import tiled_linear as tiled_linear
