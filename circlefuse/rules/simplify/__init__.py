"""Constants, shapes, no-ops and chains."""

from circlefuse.rewrite import Rule
from circlefuse.rules.simplify import (
    arithmetic,
    broadcasts,
    concatenations,
    constants,
    identities,
    quantization,
    reshape_regions,
    reshapes,
    shapes,
    slices,
)

SIMPLIFY: tuple[Rule, ...] = (
    # What vanishes outright.
    constants.fold_constants,
    constants.fold_selected_elements,
    shapes.fold_shape,
    shapes.fold_reshape_shape,
    identities.remove_identity,
    identities.remove_neutral_operand,
    identities.remove_select,
    # Ops that are reshapes, so that the rules after them meet one spelling.
    reshapes.simplify_reshape,
    slices.slice_to_reshape,
    concatenations.simplify_concatenation,
    # Chains.
    reshapes.merge_reshapes,
    reshapes.absorb_reshape,
    reshapes.skip_reshape,
    reshape_regions.remove_reshapes,
    broadcasts.remove_broadcast,
    concatenations.slice_concatenation,
    concatenations.rejoin_slices,
    concatenations.merge_concatenations,
    slices.merge_slices,
    slices.slices_to_split,
    slices.split_to_slice,
    slices.reshape_before_split,
    slices.gather_to_slice,
    slices.gather_nd_to_gather,
    arithmetic.absorb_negation,
    arithmetic.absorb_logical_not,
    arithmetic.merge_reciprocal,
    arithmetic.merge_constant_operands,
    arithmetic.fold_shift_into_summand,
    arithmetic.merge_reductions,
    arithmetic.merge_casts,
    quantization.merge_conversions,
    quantization.copy_quantized,
    quantization.compute_quantized,
    quantization.fold_requantization,
)
