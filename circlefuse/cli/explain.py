from circlefuse.cli import console, options


def explain(
    model: options.Model,
    target: options.Target = "portable",
    requantize: options.Requantize = False,
    no_new_ops: options.NoNewOps = False,
    runtime_version: options.RuntimeVersion = None,
    without_op: options.WithoutOp = [],
    only: options.Only = [],
    skip: options.Skip = [],
    enable: options.Enable = [],
    rules: options.RuleFiles = [],
    as_json: options.Json = False,
    limit: options.Limit = [],
) -> None:
    """Say why rewrites do not apply, and which flag would allow them."""
    from circlefuse import api
    from circlefuse.report.declined import render_declined

    with console.working(f"Reading {model.name}"):
        declined = api.explain(
            model,
            target=target,
            requantize=requantize,
            no_new_ops=no_new_ops,
            runtime_version=runtime_version,
            without_ops=without_op,
            only=only,
            skip=skip,
            enable=enable,
            rules=rules,
        )
    data = {"format": "circlefuse-explanation", "version": 1, "declined": [entry._asdict() for entry in declined]}
    console.present(data, render_declined(declined), as_json)
