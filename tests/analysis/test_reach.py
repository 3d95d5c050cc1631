"""A reach follows the graph as it changes."""

from circlefuse import ops
from circlefuse.analysis.hazards import STEP
from circlefuse.analysis.reach import Reach
from circlefuse.testing import model_of, tensor


def test_a_tensor_is_clear_once_its_last_way_to_the_hazard_is_gone():
    y = ops.Tanh(tensor(4))
    model = model_of([ops.Floor(y), ops.Ceil(y)])
    (graph,) = model.graphs
    reach = Reach(model, STEP)
    assert not reach.holds(graph.outputs)

    def swap(old, new):
        graph._replace([old], {new: graph.position(old)})
        reach.update(graph, [new], [old])
        return reach.holds(graph.inputs)

    _, floor, ceil = graph.nodes()
    first, second = (ops.Abs(op.x)._rewired(op.inputs, op.outputs) for op in (floor, ceil))
    assert swap(floor, first)
    assert not swap(ceil, second)
    assert swap(second, ceil)
