"""Ops spelled in other ops, for targets that lack them or leave them to a CPU."""

from circlefuse.rewrite import Rule
from circlefuse.rules.expansions import (
    control_flow,
    functions,
    gathers,
    joins,
    linear,
    masks,
    operands,
    pads,
    slices,
    unsigned,
    weights,
)
from circlefuse.rules.lowering import splits
from circlefuse.rules.simplify import constants, reshapes, shapes

RETYPINGS: tuple[Rule, ...] = (
    weights.store_decoded_weights,
    weights.dequantize_hybrid_weights,
    weights.dequantize_operands,
    weights.densify_weights,
    weights.drop_bias_type,
    unsigned.compute_in_int8,
)
"""The same op in other element types."""

# Of an op's expansions the first that ends in supported ops stays, so the cheapest comes first.
EXPANSIONS: tuple[Rule, ...] = (
    # What an earlier step of the chain has made foldable.
    constants.fold_constants,
    shapes.fold_shape,
    reshapes.simplify_reshape,
    control_flow.unroll_loop,
    control_flow.inline_branch,
    control_flow.select_branch,
    constants.fold_refused_constants,
    # The same op in a plainer form.
    linear.add_bias,
    linear.flatten_bias,
    linear.flatten_before_dense,
    linear.swap_matmul_operands,
    linear.transpose_matmul_operands,
    linear.unfuse_activation,
    operands.copy_repeated_operand,
    operands.scalars_to_vectors,
    operands.spread_slopes,
    operands.narrow_slice_bounds,
    operands.give_reshape_its_shape,
    # Data movement.
    slices.expand_to_slice,
    slices.stride_to_reshape,
    slices.slice_to_strided_slice,
    slices.slice_to_gather,
    slices.unpack_to_split,
    splits.split_to_slices,
    gathers.flatten_gather_indices,
    gathers.flatten_gather_nd,
    gathers.flatten_batched_gather,
    joins.pack_to_concatenation,
    joins.broadcast_to_tile,
    joins.broadcast_to_mul,
    joins.tile_to_concatenation,
    joins.fill_to_broadcast,
    gathers.lookup_to_gather,
    pads.mirror_pad_to_concatenation,
    pads.mirror_pad_to_gather,
    pads.reverse_to_slice,
    pads.resize_to_gather,
    # Masks.
    masks.select_to_select_v2,
    masks.one_hot_to_select,
    masks.logic_to_arithmetic,
    operands.move_mask_as_numbers,
    # Arithmetic.
    linear.replace_mediapipe_conv,
    linear.transpose_conv_to_conv,
    linear.groups_to_depthwise,
    linear.split_groups,
    linear.repeat_depthwise_channels,
    linear.dense_to_conv,
    linear.expand_matmul_to_dense,
    functions.leaky_relu_to_prelu,
    functions.rectifier_to_maximum,
    functions.expand_rectifier,
    functions.expand_hard_swish,
    functions.approximate_gelu,
    functions.expand_gelu,
    functions.scale_before_softmax,
    functions.expand_softmax,
    functions.expand_log_softmax,
    functions.expand_l2_normalization,
    functions.expand_arithmetic,
    functions.expand_add_n,
    functions.arg_min_to_arg_max,
    masks.expand_arg_extreme,
    *RETYPINGS,
    # The same op on other operands. These come last, since they could begin any chain and help few.
    operands.align_ranks,
    operands.add_leading_axes,
    operands.tile_operands,
    linear.fold_batch_into_rows,
    linear.tile_matmul_batches,
    operands.widen_constants,
)
