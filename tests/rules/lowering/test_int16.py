"""Int16 activations, and the int8 ops that XNNPACK lacks, computed in float."""

from dataclasses import replace

import numpy as np
import pytest

from circlefuse import edit_interface, ops, optimize
from circlefuse.ir import INT8, INT16, Const, Quantization, TensorType
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, Settings, rewrite, rule
from circlefuse.rules.lowering.precision import compute_in_float, compute_int16_in_float
from circlefuse.runtimes.litert import XNNPACK
from circlefuse.runtimes.runnable import Runnable
from circlefuse.runtimes.runtime import Call
from circlefuse.targets import target_named
from circlefuse.testing import applies, catches, declines, randn, tensor
from circlefuse.testing.graphs import model_of
from circlefuse.testing.worker import shared_worker
from tests.rules.lowering.support import RELU, conv, image

(REGIONS,) = (step for step in PIPELINE.passes if compute_int16_in_float in step.rules)
ON_XNNPACK = {"target": "xnnpack", "requantize": True}
INT16_ON_XNNPACK = {"encoding": "int16", **ON_XNNPACK}


def int16(scale, *shape):
    return TensorType(shape, INT16, Quantization.of(scale))


def block(batch=1):
    x = conv(tensor(batch, 8, 8, 8), 8, 3, activation=RELU)
    y = ops.DepthwiseConv2D(x, randn(1, 3, 3, 8), randn(8))
    pooled = ops.AveragePool2D(ops.Add(x, y), (8, 8), padding=ops.Padding.VALID)
    return [ops.Tanh(y), ops.FullyConnected(ops.reshape(pooled, (-1, 8)), randn(4, 8), randn(4))]


def attention():
    halves = ops.Split(Const(2), tensor(1, 16, 32), 2)
    keys = ops.Transpose(halves.result(1), ops.vector((0, 2, 1)))
    return ops.Softmax(ops.Mul(ops.BatchMatMul(halves.result(0), keys), Const(0.1)))


def upsampling():
    return ops.TransposeConv(ops.vector((1, 16, 16, 8)), randn(8, 3, 3, 16), image(), randn(8), (2, 2))


@pytest.mark.parametrize("build", [block, lambda: block(-1), attention, upsampling])
def test_only_the_inputs_and_outputs_of_a_region_stay_int16(build):
    result = applies(REGIONS, build(), **INT16_ON_XNNPACK)
    (graph,) = result.graphs
    tensors = {tensor for op in graph.nodes() for tensor in op.outputs if tensor.type.dtype is INT16}
    assert tensors == set(graph.outputs)
    assert all(op.weights.storage.type.dtype is INT8 for op in graph.nodes() if isinstance(op, ops.Linear))


def test_a_result_still_saturates_inside_a_region():
    x = tensor(4, 64, dtype=INT16, quant=Quantization.of(2**-12))
    narrow = ops.Mul(x, Const(4.0)).typed(int16(2**-13, 4, 64))
    y = ops.FullyConnected(narrow, randn(64, 64), randn(64)).typed(int16(2**-8, 4, 64))
    leaving = [ops.Dequantize, ops.Mul, ops.Maximum, ops.Minimum, ops.FullyConnected, ops.Quantize]
    applies(REGIONS, y, leaving=leaving, **ON_XNNPACK)


def test_conversions_at_the_border_join_the_region():
    x = ops.Quantize(image()).typed(int16(2**-14, 1, 8, 8, 16))
    y = ops.Dequantize(conv(x, 16, 3).typed(int16(2**-9, 1, 8, 8, 16)))
    applies(REGIONS, y, leaving=[ops.Maximum, ops.Minimum, ops.Conv2D, ops.Maximum, ops.Minimum], **ON_XNNPACK)


def test_int16_stays_without_requantize_and_where_it_has_kernels():
    declines(REGIONS, block(), encoding="int16", target="xnnpack", because="quantized values would change")
    for target in ("tflm", "ethos-u55"):
        declines(
            REGIONS, ops.Add(image(), image()), encoding="int16", requantize=True, target=target, because="no faster"
        )


def test_a_gpu_gets_all_but_the_conversions_and_the_advised_edits_remove_those():
    result = optimize(model_of(block(), "int16"), target="gpu", requantize=True, verify=False)
    assert {op["edit"] for op in result.unsupported} == {"--input-type float32", "--output-type float32"}
    edited = edit_interface(result.model, input_type="float32", output_type="float32").model
    assert not optimize(edited, target="gpu", verify=False).unsupported


def test_verification_catches_a_layer_without_its_bias():
    @rule
    def unbiased(layer: ops.Conv2D, m: Match):
        (result,) = compute_int16_in_float.function(layer, m, region=[m.root]).values()
        return ops.Quantize(replace(result.x, bias=None)).typed(result.type)

    catches(unbiased, conv(image(8, 4), 16), **INT16_ON_XNNPACK)


def test_an_int8_matmul_stays_in_the_partition():
    y = ops.BatchMatMul(tensor(2, 32, 16), tensor(2, 16, 32))
    leaving = [ops.Dequantize, ops.Dequantize, ops.BatchMatMul, ops.Quantize]
    applies(compute_in_float, y, leaving=leaving, encoding="int8", **ON_XNNPACK)


def test_the_reciprocal_root_of_a_quantized_zero_still_saturates():
    type = TensorType((64,), INT8, Quantization.of(0.01, -128))
    source = model_of(ops.Rsqrt(tensor(64, dtype=INT8, quant=type.quant)).typed(type))
    result, journal = rewrite(source, Settings(PIPELINE, target_named("xnnpack"), True))
    zeros = [Call(None, {"0": np.full(64, -128, np.int8)})]
    assert journal.patches
    np.testing.assert_array_equal(Runnable(result, "result", shared_worker()).run(XNNPACK, zeros), 127)


def test_a_conversion_alone_is_no_region():
    x = tensor(1, 4096, dtype=INT16, quant=Quantization.of(0.001))
    y = ops.Quantize(x).typed(TensorType(x.type.shape, INT8, Quantization.of(0.1)))
    declines(PIPELINE, y, target="xnnpack", requantize=True)
