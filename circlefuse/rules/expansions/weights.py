"""Weights in an encoding that the target does not read."""

from dataclasses import replace

import numpy as np

from circlefuse import ops
from circlefuse.ir import FLOAT32, INT16, INT64, UINT8, Const, Decode, Op, Opaque, Tensor, Value, constant, require
from circlefuse.rewrite import Match, Replacement, Tag, rule
from circlefuse.rules.common.readers import substituted

_DEQUANTIZING = {"EMBEDDING_LOOKUP", "CUSTOM:TFLite_Detection_PostProcess"}
_HYBRID = {"LSTM", "RNN", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"}


def has_encoded_tensor(op: Op) -> bool:
    """Whether it reads or writes anything but plain float32."""
    for tensor in op.input_tensors + op.outputs:
        if tensor.type.dtype is not FLOAT32 or (isinstance(tensor, Const) and tensor.is_packed):
            return True
    return False


@rule(exact=True)
def store_decoded_weights(op: Decode, m: Match) -> Replacement:
    """dequantize(W), or densify(W)  ⇒  a constant

    Float16 and quantized weights become float32, and sparse ones become dense in their own type.
    """
    if op.kind == "DEQUANTIZE":
        return _in_float32(constant(op.stored).storage)
    dense = constant(op.stored).unpacked()
    decoders = [reader for reader in m.readers(op.outputs[0]) if isinstance(reader, Decode)]
    results: dict[Tensor, Value] = {decoder.outputs[0]: dense.decoded() for decoder in decoders}
    return results | {op.outputs[0]: dense}


@rule(tags=Tag.REQUANTIZES)
def dequantize_hybrid_weights(op: ops.Linear | ops.BatchMatMul, m: Match) -> Value:
    """W∗x, with x in float and W in integers  ⇒  dequantize(W)∗x

    The input is no longer quantized on the way. Weights with a scale for each channel stay int8 in the file where the
    target can decode them, and all others become float32.
    """
    stored = constant(op.weights if isinstance(op, ops.Linear) else op.b)
    require(op.type.dtype is FLOAT32 and (stored.type.quant or stored._companions))
    weights = stored.storage.unpacked()
    quant = weights.type.quant
    require(not (quant and any(quant.zero_points)), "its weights have a zero point, which hybrid kernels ignore")
    weights = weights.decoded() if quant and quant.per_channel else _in_float32(weights)
    widened = substituted(op, {stored: weights})
    if isinstance(widened, ops.FullyConnected | ops.BatchMatMul):
        return replace(widened, asymmetric_quantize_inputs=False)
    return widened


@rule(effects=True, tags=Tag.REQUANTIZES, when=lambda op, _: op.kind in _DEQUANTIZING | _HYBRID)
def dequantize_operands(op: Opaque, m: Match) -> Replacement:
    """f(q), with q in integers and the result in float  ⇒  f(dequantize(q))

    Exact for embeddings and detection post-processing, whose kernels do just that. Not for LSTM, RNN and SVDF.
    """
    narrow = [tensor for tensor in op.input_tensors if tensor.type.quant or tensor._companions]
    require(narrow and op.type.dtype is FLOAT32)
    m.exact = op.kind in _DEQUANTIZING
    require(m.exact or all(tensor.type.dtype is not UINT8 for tensor in narrow))  # old files mean int8 by that
    widened = substituted(op, {t: _in_float32(t) if isinstance(t, Const) else ops.Dequantize(t) for t in narrow})
    return {tensor: widened.result(index) for index, tensor in enumerate(op.outputs)}


@rule
def densify_weights(op: ops.FullyConnected, m: Match) -> Value:
    """W·x, with W sparse  ⇒  W·x, with W dense"""
    weights = constant(op.weights)
    require(weights.is_sparse)
    return replace(op, weights=weights.unpacked())


@rule
def drop_bias_type(op: ops.Conv2D | ops.FullyConnected | ops.TransposeConv, m: Match) -> Value:
    """W∗x + b in int16, naming the type of b  ⇒  the same with b in int64

    Older runtimes lack the option, and always add up in int64. Exact if it named that type.
    """
    require(op.x.type.dtype is INT16 and op.quantized_bias_type is not FLOAT32)
    m.exact = op.quantized_bias_type is INT64
    bias = op.bias and Const.from_raw(constant(op.bias).raw.astype(np.int64), op.bias.type.quant)
    return replace(op, bias=bias, quantized_bias_type=FLOAT32)


def _in_float32(stored: Const) -> Const:
    plain = stored.unpacked()
    require(plain.type.quant or plain.raw.dtype.kind == "f")
    return Const.from_raw(plain.rounded_values.astype(np.float32))
