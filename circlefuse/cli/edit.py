from collections.abc import Sequence
from pathlib import Path
from typing import Any

from circlefuse.cli import console, options
from circlefuse.cli.declaring import command, option
from circlefuse.cli.options import names_option
from circlefuse.errors import UsageError

_SHAPES, _NAMES, _CUTS, _FORMS = "Shapes", "Names and order", "Cutting", "Types and layout"


@command("Change a model's inputs and outputs.")
@options.model
@options.output
@option("--input-shape", "NAME=1,224,224,3", "Pin an input; -1 leaves an axis.", _SHAPES, multiple=True)
@option("--batch", "N", "Pin the first axis of inputs where it is dynamic.", _SHAPES, type=int)
@option("--rename", "OLD=NEW", "Rename an input or output, in signatures too.", _NAMES, multiple=True)
@names_option("--input-order", "A,B", "Put these inputs first, in this order.", _NAMES)
@names_option("--output-order", "A,B", "Put these outputs first, in this order.", _NAMES)
@names_option("--cut-inputs", "A,B", "Start at these tensors.", _CUTS)
@names_option("--cut-outputs", "A,B", "End at these tensors; list an output to keep it.", _CUTS)
@option("--io-type", "TYPE", "float32, int8 or uint8, at both ends.", _FORMS)
@option("--input-type", "TYPE", "The same, for the inputs alone.", _FORMS)
@option("--output-type", "TYPE", "The same, for the outputs alone.", _FORMS)
@option("--io-layout", "nhwc", "Remove the transposes at both ends.", _FORMS)
@option("--input-layout", "nhwc", "The same, for the inputs alone.", _FORMS)
@option("--output-layout", "nhwc", "The same, for the outputs alone.", _FORMS)
@option("--assume-nchw", None, "Take any end with four axes as NCHW.", _FORMS)
@options.verify
@options.inputs
@options.as_json
@options.limits
def edit(
    model: Path, output: Path, input_shape: Sequence[str], rename: Sequence[str], as_json: bool, **settings: Any
) -> None:
    """Change a model's inputs and outputs. Names and shapes are those of the source model."""
    from circlefuse import api
    from circlefuse.formats.files import format_of, require_writable
    from circlefuse.report.interface import render_edit

    shapes = options.pairs(input_shape, "--input-shape", "NAME=1,224,224,3", split_last=True)
    for aspect in ("type", "layout"):
        both = settings.pop(f"io_{aspect}")
        settings |= {name: settings[name] or both for name in (f"input_{aspect}", f"output_{aspect}")}
    require_writable(output)
    with console.working(f"Editing {model.name}"):
        edited = api.edit_interface(
            model,
            format=format_of(output),
            input_shapes={name: _shape(text) for name, text in shapes.items()},
            rename=options.pairs(rename, "--rename", "OLD=NEW", split_last=True),
            **settings,
        )
        edited.save(output)
    if as_json:
        console.show_json(edited.report())
    else:
        console.show(render_edit(edited.report()))


def _shape(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")] if text else []
    except ValueError:
        raise UsageError(f"a shape is whole numbers with commas between them, not {text!r}") from None
