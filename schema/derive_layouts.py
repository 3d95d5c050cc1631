"""Derive the wire layouts of TFLite and Circle from their makers' Python bindings.

    python schema/derive_layouts.py

rewrites circlefuse/formats/layouts/*.json. Each table becomes a list of
[slot, field, kind, default]. A kind is a `struct` code, `enum:NAME:CODE`, `string`, `bytes`,
`vector:CODE`, `table:NAME`, `tables:NAME` or `union:NAME`; a union's tag is in the slot before it.
"""

import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import Any

LAYOUTS = Path(__file__).parent.parent / "circlefuse" / "formats" / "layouts"

_CODES = {
    "Bool": "?", "Int8": "b", "Uint8": "B", "Int16": "h", "Uint16": "H", "Int32": "i", "Uint32": "I",
    "Int64": "q", "Uint64": "Q", "Float32": "f", "Float64": "d",
}  # fmt: skip

# The bindings do not say which enum a field holds. These are the ones that circlefuse reads by name.
_TYPE_FIELDS = "type in_data_type out_data_type output_type out_type idx_out_type key_dtype value_dtype"
_ENUM_FIELDS = {
    **dict.fromkeys([*_TYPE_FIELDS.split(), "quantized_bias_type"], "TensorType"),
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
}

# Deprecated fields have no accessors, but old files fill them.
_DEPRECATED: dict[str, list[list[Any]]] = {
    "SignatureDef": [[3, "deprecated_tag", "string", None]],
    "ResizeBilinearOptions": [[0, "new_height", "i", 0], [1, "new_width", "i", 0]],
}
_DEPRECATED_IN_CIRCLE: dict[str, list[list[Any]]] = {"SubGraph": [[5, "data_format", "b", 0]]}

# The IR has one name for a field that the formats spell differently.
_RENAMED = {"adjoint_lhs": "adj_x", "adjoint_rhs": "adj_y"}


class _Recorder:
    """Stands in for a flatbuffers Builder, and notes the one call made on it."""

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self.__dict__.update(method=method, arguments=arguments)


def _tflite_bindings() -> dict[str, Any]:
    return vars(importlib.import_module("ai_edge_litert.schema_py_generated"))


def _circle_bindings() -> dict[str, Any]:
    package = importlib.import_module("circle_schema.v0_10.circle")
    names: dict[str, Any] = {}
    for module in pkgutil.iter_modules(package.__path__):
        names.update(vars(importlib.import_module(f"{package.__name__}.{module.name}")))
    return names


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[a-z])(?=2$)", "_", name).lower()


def _reference_kind(bindings: dict[str, Any], table: str, field: str) -> str:
    """What an offset points to, which only the generated accessor shows."""
    accessor = inspect.getsource(getattr(bindings[table], field))
    if "_tab.Union(" in accessor:
        unpack = inspect.getsource(bindings[f"{table}T"]._UnPack)
        creators = re.findall(rf"(\w+)Creator\(self\.\w+, \w+\.{field}\(\)\)", unpack)
        return f"union:{creators[0]}"
    if child := re.search(r"obj = (?:\w+\.)*(\w+)\(\)", accessor):
        return f"{'tables' if '_tab.Vector(' in accessor else 'table'}:{child[1]}"
    if element := re.search(r"_tab\.Get\(flatbuffers\.number_types\.(\w+)Flags", accessor):
        return "bytes" if element[1] == "Uint8" else f"vector:{_CODES[element[1]]}"
    if "_tab.String(o" in accessor:
        return "string"
    raise NotImplementedError(f"{table}.{field} is of a kind that the reader lacks")


def _table_fields(bindings: dict[str, Any], table: str) -> list[list[Any]]:
    fields = []
    for function in [name for name in bindings if name.startswith(f"{table}Add")]:
        field = function.removeprefix(f"{table}Add")
        if not hasattr(bindings[table], field):
            continue
        recorder = _Recorder()
        bindings[function](recorder, 0)
        slot, _, default = recorder.arguments
        name = _RENAMED.get(_snake_case(field), _snake_case(field))
        if code := _CODES.get(recorder.method.removeprefix("Prepend").removesuffix("Slot")):
            enum = _ENUM_FIELDS.get(f"{table}.{name}") or _ENUM_FIELDS.get(name)
            fields.append([slot, name, f"enum:{enum}:{code}" if enum else code, default])
        else:
            fields.append([slot, name, _reference_kind(bindings, table, field), None])
    tags = {slot - 1 for slot, _, kind, _ in fields if kind.startswith("union:")}
    return [field for field in fields if field[0] not in tags]


def _layout(bindings: dict[str, Any], *deprecated: dict[str, list[list[Any]]]) -> dict[str, Any]:
    tables = {
        name: sorted(_table_fields(bindings, name) + [f for extra in deprecated for f in extra.get(name, [])])
        for name, value in sorted(bindings.items())
        if inspect.isclass(value) and hasattr(value, "GetRootAs")
    }
    kinds = {kind for fields in tables.values() for _, _, kind, _ in fields}
    used = {kind.split(":")[1] for kind in kinds if kind.startswith(("enum:", "union:"))} | {"BuiltinOperator"}
    enums = {name: {k: v for k, v in vars(bindings[name]).items() if not k.startswith("_")} for name in sorted(used)}
    return {"tables": tables, "enums": enums}


def render(format: str) -> str:
    """The contents of a layout file, with one table or enum on each line."""
    if format == "tflite":
        layout = _layout(_tflite_bindings(), _DEPRECATED)
    else:
        layout = _layout(_circle_bindings(), _DEPRECATED, _DEPRECATED_IN_CIRCLE)
    sections = [
        f'"{section}": {{\n' + ",\n".join(f'"{name}": {json.dumps(entry)}' for name, entry in entries.items()) + "\n}"
        for section, entries in layout.items()
    ]
    return "{" + ",\n".join(sections) + "}\n"


if __name__ == "__main__":
    for name in ("tflite", "circle"):
        (LAYOUTS / f"{name}.json").write_text(render(name))
