"""What differs between two models, as schema/diff.schema.json has it."""

from collections.abc import Iterator, Mapping
from typing import Any

from circlefuse.driver.inspection import outline
from circlefuse.ir import Model, Tensor
from circlefuse.runtimes.runtime import Runtime
from circlefuse.runtimes.worker import RunError, Worker
from circlefuse.verify.layers import compare_layers
from circlefuse.verify.samples import Samples

DIFF_VERSION = 1


def differences(
    a: Model, b: Model, values: bool, tolerance: float | None, inputs: Samples | None, runtime: Runtime | None
) -> dict[str, Any]:
    before, after = outline(a), outline(b)
    ports = dict(_ports(before)), dict(_ports(after))
    return {
        "format": "circlefuse-diff",
        "version": DIFF_VERSION,
        "a": before,
        "b": after,
        "interface": [
            {"place": place, "a": ports[0].get(place), "b": ports[1].get(place)}
            for place in ports[0] | ports[1]
            if _without_index(ports[0].get(place)) != _without_index(ports[1].get(place))
        ],
        "values": _values(a, b, tolerance, inputs, runtime) if values else _unseen("skipped", None),
        "runtime": runtime and runtime.name,
    }


def _ports(model: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for side in ("input", "output"):
        yield from ((f"{side} {position}", port) for position, port in enumerate(model[f"{side}s"]))
        for signature in model["signatures"]:
            yield from ((f"{signature['key']} {side} {port['name']}", port) for port in signature[f"{side}s"])


def _without_index(port: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    return port and {**port, "tensor": None}


def _values(
    a: Model, b: Model, tolerance: float | None, inputs: Samples | None, runtime: Runtime | None
) -> dict[str, Any]:
    try:
        with Worker() as worker:
            layers = compare_layers(a, b, worker, inputs, tolerance, runtime)
    except RunError as error:
        return _unseen("inconclusive", str(error))
    parted = next((index for index, layer in enumerate(layers) if not layer.agrees), None)
    return {
        "status": "agree" if parted is None else "part",
        "reason": None,
        "first_parted": parted,
        "layers": [
            {
                "a": _layer(a, pair.a),
                "b": _layer(b, pair.b),
                "matched_by": pair.matched_by,
                "error": error if error < float("inf") else None,
                "agrees": agrees,
            }
            for pair, error, agrees in layers
        ],
    }


def _unseen(status: str, reason: str | None) -> dict[str, Any]:
    return {"status": status, "reason": reason, "first_parted": None, "layers": []}


def _layer(model: Model, tensor: Tensor) -> dict[str, Any]:
    graph = model.graphs[0]
    op = graph.producer(tensor)
    return {"name": tensor.name, "op": op and op.kind, "is_output": tensor in graph.outputs}
