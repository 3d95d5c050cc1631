from circlefuse.cli import console, options


def explain(
    model: options.ModelPath,
    target: options.Target = "portable",
    requantize: options.Requantize = False,
    only: options.Only = None,
    skip: options.Skip = None,
    enable: options.Enable = None,
    rules: options.RuleFiles = None,
    as_json: options.Json = False,
) -> None:
    """List each rewrite that nearly applies, why it does not, and the flag that would allow it."""
    from circlefuse import api
    from circlefuse.report.declined import render_declined

    with console.working(f"Reading {model.name}"):
        declined = api.explain(
            model,
            target=target,
            requantize=requantize,
            only=options.names(only),
            skip=options.names(skip),
            enable=options.names(enable),
            rules=rules or (),
        )
    if as_json:
        entries = [entry._asdict() for entry in declined]
        console.show_json({"format": "circlefuse-explanation", "version": 1, "declined": entries})
    else:
        console.show(render_declined(declined))
