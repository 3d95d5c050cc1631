"""Typed records for the ops that rules need. Every other op is `Opaque`."""

from circlefuse.ops.activation import Activation, Fusable, activation_of
from circlefuse.ops.binary import (
    Add,
    Arithmetic,
    Binary,
    Comparison,
    Div,
    Equal,
    FloorDiv,
    FloorMod,
    Greater,
    GreaterEqual,
    Less,
    LessEqual,
    Maximum,
    Minimum,
    Mul,
    NotEqual,
    Pow,
    Prelu,
    Select,
    SelectV2,
    SquaredDifference,
    Sub,
)
from circlefuse.ops.blocks import DepthToSpace, SpaceToDepth
from circlefuse.ops.circle import InstanceNorm, RmsNorm, Rope, RopeMode
from circlefuse.ops.composite import Composite
from circlefuse.ops.custom import Erf, FlexErf, TransposeConvBias
from circlefuse.ops.elementwise import (
    Abs,
    Cast,
    Ceil,
    Clamp,
    Conversion,
    Cos,
    Dequantize,
    Elementwise,
    Elu,
    Exp,
    Floor,
    Gelu,
    HardSwish,
    LeakyRelu,
    Log,
    Logistic,
    Neg,
    Quantize,
    Relu,
    Relu0To1,
    Relu6,
    ReluN1To1,
    Round,
    Rsqrt,
    Sin,
    Sqrt,
    Square,
    Tanh,
    Unary,
    clamp,
)
from circlefuse.ops.generating import Fill, OneHot, ShapeOf
from circlefuse.ops.joining import Concatenation, Pack, Split, SplitV, Unpack
from circlefuse.ops.linear import (
    BatchMatMul,
    Conv2D,
    Convolution,
    DepthwiseConv2D,
    FullyConnected,
    Linear,
    TransposeConv,
)
from circlefuse.ops.movement import (
    BroadcastTo,
    ExpandDims,
    Movement,
    Reshape,
    Reshaping,
    Squeeze,
    Tile,
    Transpose,
    reshape,
    vector,
)
from circlefuse.ops.normalization import L2Normalization, LogSoftmax, Softmax
from circlefuse.ops.pads import BatchToSpace, MirrorPad, MirrorPadMode, Pad, Padded, PadV2, SpaceToBatch
from circlefuse.ops.pools import AveragePool2D, MaxPool2D, Pool
from circlefuse.ops.reduction import (
    ArgExtreme,
    ArgMax,
    ArgMin,
    Cumsum,
    Mean,
    ReduceMax,
    ReduceMin,
    ReduceProd,
    Reduction,
    Sum,
)
from circlefuse.ops.resizing import Resize, ResizeBilinear, ResizeNearestNeighbor
from circlefuse.ops.slicing import Gather, GatherNd, Slice, StridedSlice
from circlefuse.ops.slicing import strided_slice as strided_slice  # for the rules, and not public
from circlefuse.ops.volume import Conv3D
from circlefuse.ops.window import Padding, Pair, Window, Windowed

__all__ = [
    "Abs", "Activation", "Add", "ArgExtreme", "ArgMax", "ArgMin", "Arithmetic", "AveragePool2D", "BatchMatMul",
    "BatchToSpace", "Binary", "BroadcastTo", "Cast", "Ceil", "Clamp", "Comparison", "Composite", "Concatenation",
    "Conv2D", "Conv3D", "Conversion", "Convolution", "Cos", "Cumsum", "DepthToSpace", "DepthwiseConv2D", "Dequantize",
    "Div", "Elementwise", "Elu", "Equal", "Erf", "Exp", "ExpandDims", "Fill", "FlexErf", "Floor", "FloorDiv",
    "FloorMod", "FullyConnected", "Fusable", "Gather", "GatherNd", "Gelu", "Greater", "GreaterEqual", "HardSwish",
    "InstanceNorm", "L2Normalization", "LeakyRelu", "Less", "LessEqual", "Linear", "Log", "LogSoftmax", "Logistic",
    "MaxPool2D", "Maximum", "Mean", "Minimum", "MirrorPad", "MirrorPadMode", "Movement", "Mul", "Neg", "NotEqual",
    "OneHot", "Pack", "Pad", "PadV2", "Padded", "Padding", "Pair", "Pool", "Pow", "Prelu", "Quantize", "ReduceMax",
    "ReduceMin", "ReduceProd", "Reduction", "Relu", "Relu0To1", "Relu6", "ReluN1To1", "Reshape", "Reshaping", "Resize",
    "ResizeBilinear", "ResizeNearestNeighbor", "RmsNorm", "Rope", "RopeMode", "Round", "Rsqrt", "Select", "SelectV2",
    "ShapeOf", "Sin", "Slice", "Softmax", "SpaceToBatch", "SpaceToDepth", "Split", "SplitV", "Sqrt", "Square",
    "SquaredDifference", "Squeeze", "StridedSlice", "Sub", "Sum", "Tanh", "Tile", "Transpose", "TransposeConv",
    "TransposeConvBias", "Unary", "Unpack", "Window", "Windowed", "activation_of", "clamp", "reshape", "vector",
]  # fmt: skip
