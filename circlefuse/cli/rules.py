from circlefuse.cli import console
from circlefuse.report.terminal import plain


def rules() -> None:
    """List the rules, each with its formula."""
    from circlefuse.rules import PIPELINE

    labelled = [(rule.name + (" (opt-in)" if rule.opt_in else ""), rule.formula) for rule in PIPELINE.rules]
    width = max(len(label) for label, _ in labelled)
    console.show(plain(label.ljust(width + 2), "bold") + plain(formula, "not bold") for label, formula in labelled)
