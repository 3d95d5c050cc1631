from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from circlefuse.report.page import layout
from circlefuse.report.page.layout import NODE_WIDTH, lay_out


@st.composite
def graphs(draw):
    count = draw(st.integers(0, 30))
    return [sorted(draw(st.sets(st.integers(0, node - 1), max_size=3))) if node else [] for node in range(count)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(graphs())
def test_edges_go_down_and_nothing_overlaps(preds):
    rows, xs, lanes = lay_out(preds)
    for node, sources in enumerate(preds):
        assert all(0 <= rows[node] - rows[source] - 1 <= len(lanes[source]) for source in sources)
    spans = [(row, x - NODE_WIDTH / 2, x + NODE_WIDTH / 2) for row, x in zip(rows, xs, strict=True)]
    spans += [(rows[node] + step, x, x) for node, lane in enumerate(lanes) for step, x in enumerate(lane, 1)]
    assert all(left >= 0 for _, left, _ in spans)
    for (row, _, right), (next_row, left, _) in pairwise(sorted(spans)):
        assert row < next_row or right < left


def test_a_long_residual_net_stays_narrow_with_straight_shortcuts():
    preds = [[]]
    for fork in range(0, 999, 3):
        preds += [[fork], [fork + 1], [fork, fork + 2]]
    _, xs, lanes = lay_out(preds)
    assert max(xs) - min(xs) < NODE_WIDTH
    assert {len(set(lane)) for lane in lanes if lane} == {1}


def test_branches_that_were_listed_crosswise_are_untangled():
    _, xs, _ = lay_out([[], [], [1], [0]])
    assert (xs[3], xs[2]) == (xs[0], xs[1])


def test_lanes_are_given_up_rather_than_growing_with_the_square(monkeypatch):
    monkeypatch.setattr(layout, "_MOST_WAYPOINTS", 100)
    chain = [[], *([node] for node in range(59))]
    rows, _, lanes = lay_out([*chain, list(range(60))])
    assert rows == list(range(61))
    assert 0 < sum(map(len, lanes)) <= 100


def test_a_lane_that_feeds_every_row_does_not_push_the_graph_sideways():
    preds = [[], [0]]
    for total in range(1, 100, 2):
        preds += [[0], [total, total + 1]]
    assert max(lay_out(preds).xs) < 4 * NODE_WIDTH
