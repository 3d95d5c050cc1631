from pathlib import Path
from typing import Annotated

import typer

from circlefuse.cli import console, options


def optimize(
    model: options.ModelPath,
    output: options.Output,
    report: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Also write a report.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Also write each op's origin.")] = None,
    embed_origin: Annotated[bool, typer.Option("--embed-origin", help="Keep the origins in the model.")] = False,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="float32|float16|dynamic|int8",
            help="What to convert a Keras file or a SavedModel to. int8 is calibrated on --inputs.",
        ),
    ] = None,
    target: options.Target = "portable",
    requantize: options.Requantize = False,
    only: options.Only = None,
    skip: options.Skip = None,
    enable: options.Enable = None,
    rules: options.RuleFiles = None,
    max_rewrites: options.MaxRewrites = None,
    verify: options.Verify = True,
    verify_each: options.VerifyEach = False,
    inputs: options.Inputs = None,
) -> None:
    """Rewrite a model, check the result on the interpreter, and write it."""
    from circlefuse import api
    from circlefuse.formats.files import require_writable
    from circlefuse.report.text import render_report

    for path in filter(None, (output, report, trace)):
        require_writable(path)
    with console.working(f"Optimizing {model.name}") as progress:
        result = api.optimize(
            model,
            precision=precision,
            target=target,
            requantize=requantize,
            only=options.names(only),
            skip=options.names(skip),
            enable=options.names(enable),
            rules=rules or (),
            embed_origin=embed_origin,
            max_rewrites=max_rewrites,
            verify=verify,
            verify_each=verify_each,
            inputs=inputs,
            progress=progress,
        )
        data = result.report()
        api.save(result.model, output)
    if report is not None:
        console.write_text(report, console.as_json(data))
    if trace is not None:
        console.write_text(trace, console.as_json(result.trace()))
    console.show(render_report(data))
