"""Shapes that become known once a rewrite has made an operand constant or static."""

import heapq

from circlefuse.ir import Graph, Op, Tensor
from circlefuse.ops.shapes import refined_types
from circlefuse.rewrite.patch import Patch


def refinement_after(patch: Patch, graph: Graph) -> Patch | None:
    """The patch that passes on what can now be inferred, if anything can. `patch` has been applied.

    The source shares its tensors with the graph, so a tensor is replaced and never changed. Outputs keep their types.
    """
    vague = [op for op in patch.entering for tensor in op.outputs if not tensor.type.is_static]
    if not vague:
        return None
    pending = {graph.position(op): op for op in vague}
    order = sorted(pending)
    refined: dict[Tensor, Tensor] = {}
    rewired: dict[Op, Op] = {}
    while order:
        op = pending.pop(heapq.heappop(order))
        types = refined_types(op._renamed(refined)) if op.outputs else ()
        for tensor, type in zip(op.outputs, types, strict=True):
            if type != tensor.type and tensor not in graph.exposed:
                refined[tensor] = tensor._retyped(type)
                for reader in graph.users(tensor):
                    if (position := graph.position(reader)) not in pending:
                        pending[position] = reader
                        heapq.heappush(order, position)
        if not refined.keys().isdisjoint((*op.input_tensors, *op.outputs)):
            rewired[op] = op._renamed(refined)
    return Patch(patch.rule, patch.subgraph, patch.root, [], [], {}, refined, rewired, [], True) if refined else None
