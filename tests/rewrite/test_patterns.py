from dataclasses import replace
from typing import Annotated

import numpy as np
import pytest

from circlefuse.ir import INT8, INT32, Const, Quantization, TensorType, Value, require
from circlefuse.ops import (
    Abs,
    Activation,
    Add,
    Conv2D,
    Div,
    FullyConnected,
    Greater,
    HardSwish,
    LeakyRelu,
    Less,
    Maximum,
    Mean,
    Mul,
    Neg,
    Pair,
    Relu,
    Relu6,
    SelectV2,
    Split,
    Sub,
    Tanh,
    vector,
)
from circlefuse.rewrite import Match, Rule
from circlefuse.rewrite.patterns import either, lit, one_of, pattern, shared, where
from circlefuse.rules.fusion.activations import fuse_activation
from circlefuse.targets import Profile
from circlefuse.testing import ENCODINGS, applies, catches, declines, randn, tensor

RELU, RELU6 = Activation.RELU, Activation.RELU6
FEWEST_OPS = Profile("fewest ops", (), lambda op: 1)  # on a CPU, a quantized HARD_SWISH is no gain


@pattern
def hard_swish(x: Value):
    return Mul(Mul(x, Relu6(Add(x, lit(3)))), lit(1 / 6))


@hard_swish.replace
def fuse_hard_swish(x: Value):
    """x·relu6(x + 3)/6  ⇒  hard_swish(x)"""
    return HardSwish(x)


def spelled(x, three=3.0, sixth=1 / 6, activation=RELU6):
    return Mul(Mul(x, Add(x, Const(three), activation)), Const(sixth))


def conv(kernel=1, channels=32, **options):
    return Conv2D(tensor(1, 6, 6, 4), randn(channels, kernel, kernel, 4), randn(channels), **options)


def test_a_pair_is_an_ordinary_rule():
    assert type(fuse_hard_swish) is Rule
    assert (fuse_hard_swish.name, fuse_hard_swish.roots) == ("fuse_hard_swish", (Mul,))
    assert fuse_hard_swish.formula == "x·relu6(x + 3)/6  ⇒  hard_swish(x)"


@pytest.mark.parametrize("encoding", [encoding for encoding in ENCODINGS if encoding != "int16"])
def test_a_pattern_builds_its_own_test_model_and_matches_in_every_encoding(encoding):
    applies(
        fuse_hard_swish,
        hard_swish(tensor(4, 64)),
        leaving=[HardSwish],
        encoding=encoding,
        requantize=True,
        target=FEWEST_OPS,
    )


@pytest.mark.parametrize("swaps", range(8))
def test_operands_commute(swaps):
    def op(kind, bit, *operands):
        return kind(*operands[:: -1 if swaps >> bit & 1 else 1])

    x = tensor(4, 8)
    applies(fuse_hard_swish, op(Mul, 0, op(Mul, 1, x, Relu6(op(Add, 2, x, lit(3)))), lit(1 / 6)), leaving=[HardSwish])


def test_subtraction_does_not_commute_and_comparisons_mirror():
    @pattern
    def larger(a: Value, b: Value):
        return SelectV2(Greater(a, b), a, b)

    @pattern
    def minus_negated(a: Value, b: Value):
        return Sub(a, Neg(b))

    @larger.replace
    def to_maximum(a: Value, b: Value):
        return Maximum(a, b)

    @minus_negated.replace
    def to_add(a: Value, b: Value):
        return Add(a, b)

    a, b = tensor(16), tensor(16)
    applies(to_maximum, SelectV2(Less(b, a), a, b), leaving=[Maximum])
    declines(to_maximum, SelectV2(Less(a, b), a, b))
    applies(to_add, Sub(a, Neg(b)), leaving=[Add])
    declines(to_add, Sub(Neg(b), a))
    (add,) = applies(to_add, Sub(a, Neg(b), RELU), leaving=[Add]).compute_ops()
    assert add.activation is RELU


def test_a_spelled_out_activation_matches_a_fused_one():
    applies(fuse_hard_swish, spelled(tensor(4, 8)), leaving=[HardSwish])
    declines(fuse_hard_swish, spelled(tensor(4, 8), activation=RELU))
    declines(fuse_hard_swish, spelled(tensor(4, 8), activation=Activation.NONE))


def test_an_activation_that_the_pattern_lacks_is_never_dropped():
    x = tensor(4, 8)
    declines(fuse_hard_swish, Mul(Mul(x, Add(x, lit(3), RELU6), RELU), lit(1 / 6)), because="has a fused RELU")
    applies(fuse_hard_swish, replace(spelled(x), activation=RELU), leaving=[HardSwish, Relu])


@pattern
def clamped_twice(x: Value):
    return Sub(lit(0), Neg(x), RELU)


@clamped_twice.replace(exact=True)
def to_relu(x: Value):
    return Relu(x)


def test_a_fused_activation_matches_a_spelled_out_one():
    y = Sub(lit(0), Neg(tensor(16)))
    applies(to_relu, Relu(y), leaving=[Relu])
    applies(to_relu, replace(y, activation=RELU), leaving=[Relu])
    declines(to_relu, y)
    declines(to_relu, Relu6(y))


@pytest.mark.parametrize("activation", list(Activation))
def test_an_activation_can_be_a_parameter(activation):
    @pattern
    def plus_negated(a: Value, b: Value, activation: Activation):
        return Add(a, Neg(b), activation)

    @plus_negated.replace
    def to_sub(a: Value, b: Value, activation: Activation):
        return Sub(a, b, activation)

    (sub,) = applies(to_sub, Add(tensor(32), Neg(tensor(32)), activation), leaving=[Sub]).compute_ops()
    assert sub.activation is activation
    applies(to_sub, Relu6(Add(tensor(32), Neg(tensor(32)))), leaving=[Sub])


def test_an_operand_can_be_what_stands_before_a_fused_activation():
    @pattern
    def redundant(x: Value):
        return Abs(Relu(x))

    @redundant.replace
    def drop_abs(x: Value):
        return replace(x, activation=RELU) if isinstance(x, Conv2D) else Relu(x)

    applies(drop_abs, Abs(conv(activation=RELU)), leaving=[Conv2D])
    applies(drop_abs, Abs(Relu(tensor(16))), leaving=[Relu])


@pytest.mark.parametrize(("three", "sixth"), [(3.0001, 1 / 6), (3.0, 0.1666), (3.0, float(np.float16(1 / 6)))])
def test_a_constant_that_is_only_nearly_right_does_not_match(three, sixth):
    declines(fuse_hard_swish, spelled(tensor(4, 8), three, sixth))


def test_the_rounding_allowed_is_that_of_the_encoding():
    applies(fuse_hard_swish, spelled(tensor(4, 8), sixth=0.16663), encoding="float16")
    declines(fuse_hard_swish, spelled(tensor(4, 8), sixth=0.167), encoding="float16")
    x = tensor(4, 8)
    coarse = Const.quantized(np.array(3.0), Quantization.of(4.0), INT8).decoded()
    declines(fuse_hard_swish, Mul(Mul(x, Add(x, coarse, RELU6)), lit(1 / 6)))


def test_a_literal_may_be_repeated_but_may_not_broadcast():
    applies(fuse_hard_swish, spelled(tensor(4, 8), np.full(8, 3.0)))
    declines(fuse_hard_swish, spelled(tensor(4, 8), [3.0] * 7 + [2.0]))
    for shape in [(4, 1), (4, -1)]:
        declines(fuse_hard_swish, spelled(tensor(*shape), np.full(8, 3.0)))
    declines(fuse_hard_swish, spelled(tensor(8), np.full((1, 1), 3.0)))


def test_a_literal_is_no_integer():
    declines(to_relu, Sub(Const(0), Neg(tensor(16, dtype=INT32)), RELU))


def test_a_parameter_that_occurs_twice_is_one_value():
    x = tensor(4, 8)
    declines(fuse_hard_swish, Mul(Mul(tensor(4, 8), Add(x, lit(3), RELU6)), lit(1 / 6)))


def test_other_readers_stop_the_rewrite_unless_the_op_is_shared():
    @pattern
    def negated_twice(x: Value):
        return Tanh(Neg(shared(Neg(x))))

    @negated_twice.replace(exact=True)
    def cancel(x: Value):
        return Tanh(x)

    once = Neg(tensor(16))
    twice = Neg(once)
    applies(cancel, [Tanh(twice), Abs(once)], leaving=[Neg, Tanh, Abs])
    declines(cancel, [Tanh(twice), Abs(twice)], because="has another reader")
    declines(cancel, [Tanh(twice), twice], because="is a model output")


def test_the_next_way_to_fit_is_tried():
    @pattern
    def plus_negated(a: Value, b: Value):
        return Add(a, Neg(b))

    @plus_negated.replace
    def to_sub(a: Value, b: Value):
        return Sub(a, b)

    kept, private = Neg(tensor(16)), Neg(tensor(16))
    for operands in [(kept, private), (private, kept)]:
        applies(to_sub, [Add(*operands), kept], leaving=[Neg, Sub])


Pointwise = Annotated[
    Conv2D,
    where(lambda conv: conv.kernel == (1, 1), "the filter is not 1×1"),
    where(lambda conv: conv.out_channels % 32 == 0, "the output channels are no multiple of 32"),
]


@pattern
def negated_input(conv: Pointwise, x: Value, w: Const, b: Const | None):
    return Relu(conv.with_inputs([Neg(x), w, b]))


@negated_input.replace(opt_in=True)
def negate_weights(conv: Conv2D, x: Value, w: Const, b: Const | None):
    return replace(conv, x=x, weights=w.scaled(-np.ones(1), 0), activation=RELU)


def negating(f):
    return replace(f, x=Neg(f.x))


@pytest.mark.parametrize("stride", [(1, 1), (2, 1)])
def test_options_are_copied_from_a_matched_op(stride):
    for y in (negating(conv(stride=stride, activation=RELU)), Relu(negating(conv(stride=stride)))):
        (fused,) = applies(negate_weights, y, leaving=[Conv2D]).compute_ops()
        assert (fused.stride, fused.activation) == (stride, RELU)


def test_constraints_give_their_reason():
    declines(negate_weights, Relu(negating(conv(kernel=3))), because="not 1×1")
    declines(negate_weights, Relu(negating(conv(channels=8))), because="no multiple of 32")
    declines(negate_weights, Relu(negating(replace(conv(), weights=tensor(32, 1, 1, 4)))))


def test_options_must_be_as_written_unless_they_are_parameters():
    @pattern
    def negated(x: Value, w: Const, b: Const, stride: Pair):
        return Conv2D(Neg(x), w, b, stride)

    @negated.replace
    def absorb(x: Value, w: Const, b: Const, stride: Pair):
        return Conv2D(x, Const(-w.values), b, stride)

    applies(absorb, negating(conv(3, stride=(2, 2))), leaving=[Conv2D])
    declines(absorb, negating(conv(3, dilation=(2, 2))))


def test_numbers_axes_missing_operands_and_later_results():
    @pattern
    def leaky(x: Value, alpha: float):
        return Maximum(x, Mul(x, alpha))

    @leaky.replace
    def to_leaky(x: Value, alpha: float):
        require(alpha < 1, "the slope is too steep")
        return LeakyRelu(x, alpha)

    @pattern
    def scaled(x: Value, w: Const):
        return Neg(FullyConnected(Mean(Split(Const(0), x, 2).result(1), vector((1,))), w))

    @scaled.replace
    def seen(x: Value, w: Const):
        require(False, "it fits")

    x = tensor(4, 2, 8)
    applies(to_leaky, Maximum(Mul(Const(0.2), x), x), leaving=[LeakyRelu])
    declines(to_leaky, Maximum(Mul(Const(2.0), x), x), because="too steep")
    declines(to_leaky, Maximum(Mul(randn(8), x), x))
    declines(seen, scaled(x, randn(3, 8)), because="it fits")
    halves = Split(Const(0), x, 2)
    for half, axis, bias in [(0, 1, None), (1, 0, None), (1, 1, randn(3))]:
        with pytest.raises(AssertionError, match="no rule gave a reason"):
            declines(
                seen, Neg(FullyConnected(Mean(halves.result(half), vector((axis,))), randn(3, 8), bias)), because=""
            )


def test_sub_patterns_alternatives_and_several_pairs():
    def half(x):
        return either(Mul(x, lit(0.5)), Div(x, lit(2)))

    @pattern
    def quarter(x: Value, shift: Const | None):
        return either(Add(half(half(x)), shift), half(half(x)))

    @quarter.replace
    def to_quarter(x: Value, shift: Const | None, m: Match):
        """x/2/2  ⇒  x/4"""
        assert len(m.absorbed) == (1 if shift is None else 2)
        return Mul(x, lit(0.25)) if shift is None else Add(Mul(x, lit(0.25)), shift)

    both = one_of("tidy", to_quarter, to_relu)
    assert (both.name, both.formula, both.exact) == ("tidy", "x/2/2  ⇒  x/4", False)
    y = Div(Mul(tensor(16), lit(0.5)), lit(2))
    applies(both, y, leaving=[Mul])
    applies(both, Add(y, randn(16)), leaving=[Mul, Add])
    applies(both, clamped_twice(tensor(16)), leaving=[Relu])
    applies([both, fuse_activation], Add(Mul(y, lit(0.5), RELU), randn(16)), leaving=[Mul, Mul, Add])
    with pytest.raises(TypeError, match="not a pattern's replacement"):
        one_of("mixed", to_relu, fuse_activation)


def test_flags():
    assert (to_relu.exact, to_relu.opt_in, negate_weights.exact, negate_weights.opt_in) == (True, False, False, True)
    assert one_of("both", to_relu, negate_weights).opt_in
    declines(
        fuse_hard_swish,
        hard_swish(tensor(4, 8)),
        encoding="int8",
        target=FEWEST_OPS,
        because="quantized values would change",
    )


def test_a_quantized_range_stands_for_an_activation():
    x = tensor(4, 64, dtype=INT8, quant=Quantization.of(0.03, 0))

    def typed(op, low, high):
        return op.typed(TensorType((4, 64), INT8, Quantization.covering(low, high, INT8)))

    gate = typed(Add(x, lit(3)), 0, 6)
    y = typed(Mul(typed(Mul(x, gate), -3, 23), lit(1 / 6)), -0.5, 3.9)
    applies(fuse_hard_swish, y, leaving=[HardSwish], requantize=True, target=FEWEST_OPS)


def unused(x: Value, y: Value):
    return Neg(x)


def untyped(x):
    return Neg(x)


def no_op(x: Value):
    return x


def sometimes(x: Value, y: Value):
    return either(Neg(x), Add(x, y))


def bare_number(x: Value):
    return Add(x, 3)


def looks_at_types(x: Value):
    return Mean(x, vector((x.type.rank - 1,)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unused, "never uses its parameter y"),
        (untyped, "x of untyped needs a type"),
        (no_op, "must return an op"),
        (sometimes, "only some spellings of sometimes use y"),
        (bare_number, "3 cannot stand in a pattern"),
        (looks_at_types, "has no types yet"),
    ],
)
def test_a_faulty_pattern_is_an_error_at_definition(function, message):
    with pytest.raises(TypeError, match=message):
        pattern(function)


def test_a_replacement_takes_the_same_parameters():
    with pytest.raises(TypeError, match="must take the parameters of hard_swish: x"):
        hard_swish.replace(unused)


def test_a_pattern_stands_behind_verification():
    @hard_swish.replace
    def wrong(x: Value):
        return Relu(x)

    catches(wrong, spelled(tensor(4, 8)))
