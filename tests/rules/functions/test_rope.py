from dataclasses import replace

import pytest

from circlefuse.ir import Const
from circlefuse.ops import Add, Concatenation, Mul, Neg, Rope, Slice, Split, StridedSlice, Sub, vector
from circlefuse.passes.pipeline import PIPELINE
from circlefuse.rewrite import Match, rule
from circlefuse.rules.functions.rope import fuse_rope, hoist_rotary_sign
from circlefuse.testing import applies, catches, declines, randn, tensor

SHAPE = (1, 2, 3, 8)


def sliced(x):
    return [Slice(x, vector((0, 0, 0, start)), vector((-1, -1, -1, 4))) for start in (0, 4)]


def strided(x, spans=((0, 4, 1), (4, 8, 1))):
    return [
        StridedSlice(x, vector((0, 0, 0, a)), vector((0, 0, 0, b)), vector((1, 1, 1, c)), 7, 7) for a, b, c in spans
    ]


def split(x):
    halves = Split(Const(-1), x, 2)
    return [halves.result(0), halves.result(1)]


def rotate_half(x, halves, table=(8,), make=randn):
    front, back = halves
    return Add(Mul(Concatenation((Neg(back), front), -1), make(*table)), Mul(make(*table), x))


def rotate_pairs(x, halves, table=(4,), make=randn):
    (front, back), sin, cos = halves, make(*table), make(*table)
    return Concatenation((Sub(Mul(front, cos), Mul(back, sin)), Add(Mul(front, sin), Mul(back, cos))), 3)


@pytest.mark.parametrize("batch", [1, -1])
@pytest.mark.parametrize("cut", [sliced, strided, split])
@pytest.mark.parametrize("spelling", [rotate_half, rotate_pairs])
def test_rope(spelling, cut, batch):
    x = tensor(batch, *SHAPE[1:])
    applies(fuse_rope, spelling(x, cut(x)), leaving=[Rope], target="circle")


def test_tables_computed_at_run_time():
    x = tensor(*SHAPE)
    applies(fuse_rope, rotate_half(x, sliced(x), (1, 1, 1, 8), tensor), leaving=[Rope], target="circle")
    y = rotate_pairs(x, sliced(x), (1, 1, 1, 4), tensor)
    applies(fuse_rope, y, leaving=[Concatenation, Concatenation, Rope], target="circle")


def test_what_the_kernel_would_get_wrong():
    x = tensor(*SHAPE)
    declines(fuse_rope, rotate_half(x, sliced(x)), because="does not support")
    declines(fuse_rope, rotate_half(x, sliced(x), (3, 8)), target="circle", because="one position")
    for halves in [sliced(x)[::-1], split(x)[::-1], strided(x, [(0, 8, 2), (1, 8, 2)]), sliced(tensor(*SHAPE))]:
        declines(fuse_rope, rotate_half(x, halves), target="circle")


def test_verification_catches_swapped_tables():
    def swapped(op, m):
        rope = fuse_rope.function(op, m)
        return replace(rope, sin=rope.cos, cos=rope.sin)

    x = tensor(*SHAPE)
    catches(replace(fuse_rope, function=swapped), rotate_half(x, sliced(x)), target="circle")


def test_rope_needs_rank_4():
    x = tensor(*SHAPE[1:])
    declines(fuse_rope, rotate_half(x, split(x)), target="circle", because="needs rank 4")


def rotated(x, negate=Neg):
    halves = Split(Const(3), x, 2)
    return Concatenation((negate(halves.result(1)), halves.result(0)), 3)


def test_one_table_takes_the_signs_of_queries_and_keys():
    sines, q, k = tensor(1, 6, 8), tensor(1, 4, 6, 8), tensor(1, 2, 6, 8)
    outputs = [Mul(rotated(q), sines), Mul(sines, rotated(k, lambda x: Mul(x, Const(-1.0)))), Mul(q, sines)]
    result = applies(hoist_rotary_sign, outputs)
    assert sorted(op.kind for op in result.ops()) == ["CONCATENATION"] * 2 + ["MUL"] * 4 + ["SPLIT"] * 2


def test_a_sign_stays_where_the_table_is_the_larger():
    declines(hoist_rotary_sign, Mul(rotated(tensor(1, 1, 6, 8)), tensor(1, 1, 6, 8)), because="no faster")
    declines(hoist_rotary_sign, Mul(rotated(tensor(1, 4, 6, 8), lambda x: Mul(x, Const(2.0))), tensor(1, 6, 8)))


def test_verification_catches_a_lost_sign():
    @rule
    def unsigned(op: Mul, m: Match):
        (result,) = hoist_rotary_sign.function(op, m).values()
        return replace(result, b=op.b)

    catches(unsigned, Mul(rotated(tensor(1, 4, 6, 8)), tensor(1, 6, 8)))


@pytest.mark.parametrize("target", ["portable", "xnnpack"])
def test_the_sign_moves_before_the_halves_become_a_split(target):
    sines, heads = tensor(1, 6, 32), [tensor(1, 4, 6, 32) for _ in range(2)]
    halves = [[Slice(x, vector((0, 0, 0, at)), vector((1, 4, 6, 16))) for at in (0, 16)] for x in heads]
    outputs = [Mul(Concatenation((Neg(back), front), 3), sines) for front, back in halves]
    assert not any(isinstance(op, Neg) for op in applies(PIPELINE, outputs, target=target).ops())


def test_a_rotation_times_itself_keeps_its_sign():
    turned = rotated(tensor(1, 4, 6, 8))
    declines(hoist_rotary_sign, Mul(turned, turned), because="no faster")
