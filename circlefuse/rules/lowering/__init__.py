"""Rewrites whose worth depends on the target."""

from circlefuse.rewrite import Rule
from circlefuse.rules.lowering import (
    attention,
    early_slices,
    grouping,
    padding,
    pools,
    precision,
    recurrent,
    reordering,
    siblings,
    splits,
    subsampling,
    volumes,
)

# Less arithmetic comes first: a pool that has become another op no longer trades places with a convolution.
# Where several rules avoid the same fallback, the cheapest comes first.
LOWER: tuple[Rule, ...] = (
    attention.fold_scale_through_split,
    attention.narrow_mask,
    attention.guard_after_matmul,
    reordering.pool_before_conv,
    reordering.conv_before_resize,
    reordering.conv_before_concatenated_resizes,
    early_slices.hoist_slice,
    subsampling.hoist_stride,
    grouping.join_depthwise_conv,
    grouping.join_grouped_conv,
    siblings.merge_concatenated_convs,
    siblings.merge_sibling_convs,
    pools.point_pool_to_depthwise,
    pools.global_pool_to_mean,
    pools.average_pool_to_depthwise,
    padding.pad_with_zeros,
    padding.pad_max_pool_with_zeros,
    padding.pad_to_concatenation,
    padding.narrow_paddings,
    splits.split_to_slices,
    splits.nest_concatenation,
    volumes.flatten_conv3d,
    recurrent.unroll_lstm,
    precision.clamp_to_requantize,
    precision.widen_legacy_weights,
    precision.widen_hybrid_weights,
    precision.compute_in_float,
)
