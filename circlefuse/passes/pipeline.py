"""The default pipeline. Its passes run in order, and again until none has anything left to do."""

from circlefuse.passes.channels import DEAD_CHANNELS
from circlefuse.passes.duplicates import DUPLICATES
from circlefuse.passes.fitting import Fitting, LateFitting
from circlefuse.passes.lost_tensors import LOST_TENSORS
from circlefuse.passes.memory import MEMORY
from circlefuse.passes.regions import Regions
from circlefuse.passes.shared_weights import SharedWeights, fold_affine_into_shared_weights
from circlefuse.rewrite import Greedy, Legalize, Pipeline
from circlefuse.rewrite.gain import require_gain
from circlefuse.rules import expansions, functions, half_precision, kernels, layout, lowering, rank, simplify
from circlefuse.rules.expansions import indices
from circlefuse.rules.expansions.weights import has_encoded_tensor
from circlefuse.rules.functions import rope
from circlefuse.rules.fusion import activations, batch_norm, composites, forward_folding, residual
from circlefuse.rules.layout import dilation
from circlefuse.rules.lowering import precision
from circlefuse.rules.rank import pixels
from circlefuse.rules.simplify import constants

SIMPLIFYING = (
    Greedy("simplify", (composites.inline_composites, *simplify.SIMPLIFY, *layout.SIMPLIFY)),
    Regions("constants", (constants.fold_constant_subgraph,), constants.constant_subgraphs),
    DUPLICATES,
    Legalize("dilations", (dilation.fuse_dilated_conv,), unwanted=dilation.hides_its_cost),
)

PIPELINE = Pipeline(
    (
        # So that folds meet weights in the type in which they will be stored, and round them once.
        Legalize("types", expansions.RETYPINGS, concerns=has_encoded_tensor),
        # Early, since simplifying would take pieces out of a spelled-out norm.
        Greedy("norms", functions.NORMS),
        # While the halves are still slices: once they are a SPLIT, only the negation keeps ML Drift from rejoining it.
        Greedy("rotary", (rope.fuse_rope, rope.hoist_rotary_sign), backward=True),
        *SIMPLIFYING,
        # Before any fold, which would take a piece out of a spelled-out function.
        Greedy("recognize", functions.RECOGNIZE, backward=True),
        # By itself first, so that the other folds meet a chain of layers whole.
        Greedy("batch norms", (batch_norm.fold_affine,), backward=True),
        Greedy(
            "fold",
            (
                batch_norm.fold_affine,
                residual.fuse_identity_branch,
                residual.fuse_parallel_convs,
                activations.fuse_activation,
                *layout.FOLD,
            ),
            backward=True,
        ),
        Greedy("fold forward", (forward_folding.fold_affine_forward,)),
        # Runs once, when every subgraph has had its turn.
        SharedWeights("shared weights", (fold_affine_into_shared_weights,)),
        # Later, since it may take only the scale of a batch norm that could have gone forward whole.
        Greedy("fold backward", (batch_norm.fold_affine_backward,), backward=True),
        Greedy("composites", (composites.fuse_resnet_unit, composites.fuse_residual_conv), backward=True),
        Regions("int16", (precision.compute_int16_in_float,), precision.int16_regions, judge=require_gain),
        # After the folds, which show it the activations, and before any layer is fitted to a kernel.
        DEAD_CHANNELS,
        # So that the next pass meets a resize that was spelled as copies.
        Greedy("pixels", (pixels.fuse_pixel_moves,), backward=True),
        # Before a resize or its padding is lowered to other ops.
        Fitting("sub-pixel", kernels.SUB_PIXEL),
        # Before a quantized one is spelled out along its short rows.
        Fitting("softmax", kernels.SOFTMAX),
        # Last, so that these cannot take an affine that could have vanished.
        Greedy(
            "lower",
            (
                *functions.LOWER,
                batch_norm.merge_affine,
                batch_norm.mul_add_to_depthwise,
                residual.fuse_projection_shortcut,
                *lowering.LOWER,
            ),
            backward=True,
        ),
        Greedy("rank", rank.LOWER_RANK, backward=True),
        Regions("indices", (indices.narrow_to_int32,), indices.narrowable_regions, legalizes=True),
        # After all that could remove an op, or fuse it into one that the target has.
        Legalize("expand", expansions.EXPANSIONS, avoids_fallbacks=True),
        Legalize("pairs", expansions.PAIRS, unwanted=lambda _: True),
        LateFitting("kernels", kernels.RESHAPING),
        # After the expansions, which spell out further norms.
        Legalize("half-precision norms", half_precision.NORMS, unwanted=lambda _: True),
        Legalize("half precision", half_precision.OTHERS, unwanted=lambda _: True),
        # After all that could move the border between a GPU and the CPU.
        LOST_TENSORS,
        # Last, since any later rewrite would undo its plan.
        MEMORY,
    )
)
