"""The same function in shapes that a CPU's vector kernels are faster on."""

from circlefuse.rewrite import Rule
from circlefuse.rules.kernels import depthwise, folding, pads, softmax, upsampling

SUB_PIXEL: tuple[Rule, ...] = (upsampling.resize_conv_by_phases, upsampling.concatenated_resize_by_phases)

SOFTMAX: tuple[Rule, ...] = (softmax.transpose_softmax,)

RESHAPING: tuple[Rule, ...] = (
    upsampling.transposed_conv_by_phases,
    depthwise.split_large_depthwise,
    depthwise.depthwise_to_conv,
    folding.fold_width,
    folding.unfold_width,
    folding.widen_rows,
    pads.pad_whole_rows,
    pads.concatenate_zero_channels,
)
