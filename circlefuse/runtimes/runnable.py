"""Models as files that a runtime takes."""

from collections.abc import Sequence

from circlefuse.errors import ConversionError
from circlefuse.formats import write_model
from circlefuse.ir import Array, Format, Graph, Model
from circlefuse.ir.build import Placer, expressions
from circlefuse.runtimes.placement import Placement
from circlefuse.runtimes.runtime import Call, Runtime
from circlefuse.runtimes.worker import RunError, Worker


class Runnable:
    """A model that is written once for each format that it is run in. Its files last until `name` is used again."""

    def __init__(self, model: Model, name: str, worker: Worker) -> None:
        self.model = model
        self.worker = worker
        self._name = name
        self._paths: dict[Format, str] = {}

    def path(self, runtime: Runtime) -> str:
        if runtime.format not in self._paths:
            self._paths[runtime.format] = stage(self.model, runtime.format, self._name, self.worker)
        return self._paths[runtime.format]

    def run(self, runtime: Runtime, calls: Sequence[Call]) -> list[list[Array]]:
        return self.worker.call(runtime.run, self.path(runtime), calls)

    def place(self, runtime: Runtime, call: Call) -> Placement | None:
        return self.worker.call(runtime.place, self.path(runtime), call)


def stage(model: Model, format: Format, name: str, worker: Worker) -> str:
    """The path of `model` in this format. A source's own bytes are used wherever they will do."""
    if model._source is not None and model.format == format:
        return model._source.path or worker.stage(f"{name}.{format}", [model._source.blob])
    if format == "tflite" and defined_ops(model):
        model = model._copy()
        for graph in model.graphs:
            _spell_out(graph)
    try:
        return worker.stage(f"{name}.{format}", write_model(model, format))
    except ConversionError as error:
        raise RunError(str(error)) from None


def defined_ops(model: Model) -> list[str]:
    """The kinds of op in `model` that LiteRT lacks, and that run as their definitions instead."""
    return sorted({op.kind for op in model.ops() if op.has_definition})


def _spell_out(graph: Graph) -> None:
    for op in [op for op in graph.nodes() if op.has_definition]:
        definition = op.definition()
        placer = Placer(graph.producer)
        *steps, last = expressions([definition])
        placer.claims[last, 0] = op.outputs[0]
        new = [placed for step in (*steps, last) for placed in placer.place(step, f"{op.name}/definition")]
        graph._replace([op], {placed: (*graph.position(op), i) for i, placed in enumerate(new)})
