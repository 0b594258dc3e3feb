"""Matrices that stay in GGUF's quantized formats."""

from . import convolution, embedding_bag, encoder_layers  # noqa: F401 (they register themselves)
from .embedding import PackedEmbedding
from .experts import PackedExperts, packed_experts
from .formats import FORMATS, describe
from .functions import dequantize, packed_linear
from .linear import PackedLinear, project
from .matrix import PackedMatrix, pack, pack_stack, unpack
from .mlp import PackedMLP
from .multihead import PackedMultiheadAttention
from .quantizers import quantize
from .recurrent import PackedGRU, PackedGRUCell, PackedLSTM, PackedLSTMCell
from .rotation import Rotation

__all__ = [
    "FORMATS",
    "PackedEmbedding",
    "PackedExperts",
    "PackedGRU",
    "PackedGRUCell",
    "PackedLSTM",
    "PackedLSTMCell",
    "PackedLinear",
    "PackedMLP",
    "PackedMatrix",
    "PackedMultiheadAttention",
    "Rotation",
    "dequantize",
    "describe",
    "pack",
    "pack_stack",
    "packed_experts",
    "packed_linear",
    "project",
    "quantize",
    "unpack",
]

# For the packages above this one.
from .arrivals import Arrivals as Arrivals
from .composite import check_activations as check_activations
from .composite import round_to_int8 as round_to_int8
from .contents import Contents as Contents
from .contents import transpose_runs as transpose_runs
from .conversion import Packer as Packer
from .conversion import check_is_container as check_is_container
from .conversion import put_layer as put_layer
from .conversion import replace_layers as replace_layers
from .conversion import skip_patterns as skip_patterns
from .crowding import is_slightly_changed as is_slightly_changed
from .curves import Curve as Curve
from .dense_experts import DenseExperts as DenseExperts
from .dense_loading import accept_blocks as accept_blocks
from .embedding import EmbeddingKind as EmbeddingKind
from .finite import is_finite as is_finite
from .formats import R8 as R8
from .formats import TERNARY as TERNARY
from .formats import format_numbered as format_numbered
from .functions import linear as linear_with_signs  # noqa: F401
from .kinds import Blocks as Blocks
from .kinds import Kind as Kind
from .kinds import kind_of_dense as kind_of_dense
from .kinds import kind_of_packed as kind_of_packed
from .kinds import kinds_for as kinds_for
from .kinds import register as register
from .linear import TRANSPOSED as TRANSPOSED
from .linear import LinearKind as LinearKind
from .linear import check_is_linear as check_is_linear
from .matrix import blocks_shape as blocks_shape
from .matrix import check_blocks as check_blocks
from .matrix import check_header as check_header
from .matrix import factors_of as factors_of
from .matrix import pack_rows as pack_rows
from .matrix import row_slices as row_slices
from .matrix import split_rows as split_rows
from .mixtures import FILE_TYPES as FILE_TYPES
from .mixtures import Mixture as Mixture
from .mixtures import check_model_format as check_model_format
from .mlp import activation_arguments as activation_arguments
from .mlp import fused_mlp as fused_mlp
from .module import PackedModule as PackedModule
from .module import WeightedModule as WeightedModule
from .planning import TOO_NARROW as TOO_NARROW
from .planning import plan_matrix as plan_matrix
from .planning import planner_for as planner_for
from .quantizers import check_quantizable as check_quantizable
from .quantizers import empty_blocks as empty_blocks
from .quantizers import stored_scales as stored_scales
from .r8 import R8_RUN as R8_RUN
from .r8 import rotate as rotate
from .r8 import rotate_transposed as rotate_transposed
from .recurrence_composite import recurrence as recurrence_from_ops  # noqa: F401
from .rotation import hadamard as hadamard
from .rotation import rotation_arguments as rotation_arguments
from .rounding import FINE as FINE
from .rounding import drawn_floats as drawn_floats
from .rounding import rounded as rounded
from .state_dicts import STATE_KEYS as STATE_KEYS
from .state_dicts import stored_contents as stored_contents
from .ties import are_equal as are_equal
from .ties import tie_shared_matrices as tie_shared_matrices
from .weight import PackedTensor as PackedTensor
