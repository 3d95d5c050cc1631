from circlefuse.cli import console, options
from circlefuse.report.terminal import plain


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
        console.show_json([entry._asdict() for entry in declined])
        return
    lines = [
        plain(f"{entry.op}{f' (subgraph {entry.subgraph})' if entry.subgraph else ''}", "bold")
        + plain(f": {entry.rule}: {entry.reason}", "not bold")
        + plain(f" [{entry.flag}]" if entry.flag else "", "not bold green")
        for entry in declined
    ]
    console.show(lines or ["No rewrite was declined."])
