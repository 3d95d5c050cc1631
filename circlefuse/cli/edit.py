from typing import Annotated

from typer import Option

from circlefuse.cli import console, options
from circlefuse.errors import UsageError

_SHAPES, _NAMES, _CUTS, _FORMS = "Shapes", "Names and order", "Cutting", "Types and layout"
_SHAPE = "NAME=1,224,224,3"


def _option(metavar: str, help: str, section: str) -> object:
    return Option(metavar=metavar, help=help, rich_help_panel=section)


def edit(
    model: options.Model,
    output: options.Output,
    input_shape: Annotated[list[str], _option(_SHAPE, "Pin an input; -1 leaves an axis.", _SHAPES)] = [],
    batch: Annotated[int | None, _option("N", "Pin the first axis of inputs where it is dynamic.", _SHAPES)] = None,
    rename: Annotated[list[str], _option("OLD=NEW", "Rename an input or output, in signatures too.", _NAMES)] = [],
    input_order: Annotated[list[str], _option("A,B", "Put these inputs first, in this order.", _NAMES)] = [],
    output_order: Annotated[list[str], _option("A,B", "Put these outputs first, in this order.", _NAMES)] = [],
    cut_inputs: Annotated[list[str], _option("A,B", "Start at these tensors.", _CUTS)] = [],
    cut_outputs: Annotated[list[str], _option("A,B", "End at these tensors; list an output to keep it.", _CUTS)] = [],
    io_type: Annotated[str | None, _option("TYPE", "Inputs and outputs: float32, int8, uint8, int32.", _FORMS)] = None,
    input_type: Annotated[str | None, _option("TYPE", "The same, for the inputs alone.", _FORMS)] = None,
    output_type: Annotated[str | None, _option("TYPE", "The same, for the outputs alone.", _FORMS)] = None,
    io_layout: Annotated[str | None, _option("nhwc", "Remove the transposes at inputs and outputs.", _FORMS)] = None,
    input_layout: Annotated[str | None, _option("nhwc", "The same, for the inputs alone.", _FORMS)] = None,
    output_layout: Annotated[str | None, _option("nhwc", "The same, for the outputs alone.", _FORMS)] = None,
    assume_nchw: Annotated[
        bool, Option("--assume-nchw", help="Take any input or output with four axes as NCHW.", rich_help_panel=_FORMS)
    ] = False,
    verify: options.Verify = True,
    inputs: options.Inputs = None,
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Change a model's inputs and outputs.

    Names and shapes are those of the source model.
    """
    from circlefuse import api
    from circlefuse.formats.destinations import Destination, require_apart
    from circlefuse.formats.files import format_of, require_writable
    from circlefuse.report.interface import render_edit

    shapes = options.pairs(input_shape, "--input-shape", _SHAPE, split_last=True)
    require_apart([Destination(output, model)], [inputs])
    require_writable(output)
    console.leave_stdout_to([output])
    with console.working(f"Editing {model.name}"):
        edited = api.edit_interface(
            model,
            format=format_of(output),
            input_shapes={name: _shape(text) for name, text in shapes.items()},
            batch=batch,
            rename=options.pairs(rename, "--rename", "OLD=NEW", split_last=True),
            input_order=options.names(input_order),
            output_order=options.names(output_order),
            cut_inputs=options.names(cut_inputs),
            cut_outputs=options.names(cut_outputs),
            input_type=input_type or io_type,
            output_type=output_type or io_type,
            input_layout=input_layout or io_layout,
            output_layout=output_layout or io_layout,
            assume_nchw=assume_nchw,
            verify=verify,
            inputs=inputs,
        )
        edited.save(output)
    report = edited.report()
    console.present(report, render_edit(report), as_json)


def _shape(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")] if text else []
    except ValueError:
        raise UsageError(f"a shape is whole numbers with commas between them, not {text!r}") from None
