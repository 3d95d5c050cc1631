from typing import Annotated, Any

import typer

from circlefuse.cli import console, options
from circlefuse.errors import UsageError


def _option(panel: str, metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


_SHAPES, _NAMES, _CUTS, _FORMS = "Shapes", "Names and order", "Cutting", "Types and layout"
_Many = list[str] | None


def edit(
    model: options.ModelPath,
    output: options.Output,
    input_shape: Annotated[_Many, _option(_SHAPES, "NAME=1,224,224,3", "Pin an input; -1 leaves an axis.")] = None,
    batch: Annotated[int | None, _option(_SHAPES, "N", "Pin the first axis of inputs where it is dynamic.")] = None,
    rename: Annotated[_Many, _option(_NAMES, "OLD=NEW", "Rename an input or output, in signatures too.")] = None,
    input_order: Annotated[_Many, _option(_NAMES, "A,B", "Put these inputs first, in this order.")] = None,
    output_order: Annotated[_Many, _option(_NAMES, "A,B", "Put these outputs first, in this order.")] = None,
    cut_inputs: Annotated[_Many, _option(_CUTS, "A,B", "Start at these tensors.")] = None,
    cut_outputs: Annotated[_Many, _option(_CUTS, "A,B", "End at these tensors; list an output to keep it.")] = None,
    io_type: Annotated[str | None, _option(_FORMS, "TYPE", "float32, int8 or uint8, at both ends.")] = None,
    input_type: Annotated[str | None, _option(_FORMS, "TYPE", "The same, for the inputs alone.")] = None,
    output_type: Annotated[str | None, _option(_FORMS, "TYPE", "The same, for the outputs alone.")] = None,
    io_layout: Annotated[str | None, _option(_FORMS, "nhwc", "Remove the transposes at both ends.")] = None,
    input_layout: Annotated[str | None, _option(_FORMS, "nhwc", "The same, for the inputs alone.")] = None,
    output_layout: Annotated[str | None, _option(_FORMS, "nhwc", "The same, for the outputs alone.")] = None,
    assume_nchw: Annotated[
        bool, typer.Option("--assume-nchw", help="Take any end with four axes as NCHW.", rich_help_panel=_FORMS)
    ] = False,
    verify: options.Verify = True,
    inputs: options.Inputs = None,
    as_json: options.Json = False,
) -> None:
    """Change a model's inputs and outputs. Names and shapes are those of the source model."""
    from circlefuse import api
    from circlefuse.formats.files import format_of, require_writable
    from circlefuse.report.interface import render_edit

    shapes = options.pairs(input_shape, "--input-shape", "NAME=1,224,224,3", split_last=True)
    require_writable(output)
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
    if as_json:
        console.show_json(edited.report())
    else:
        console.show(render_edit(edited.report()))


def _shape(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")] if text else []
    except ValueError:
        raise UsageError(f"a shape is whole numbers with commas between them, not {text!r}") from None
