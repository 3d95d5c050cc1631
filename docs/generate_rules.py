"""Write docs/rules.md from the rules' docstrings: `python docs/generate_rules.py`."""

from pathlib import Path

from circlefuse.rewrite import Rule
from circlefuse.rules import PIPELINE

PAGE = Path(__file__).with_name("rules.md")

_INTRODUCTION = """\
# Rules

<!-- Written by docs/generate_rules.py from the rules' docstrings. -->

Rules run in the stages below, again and again until none applies. A rule only says what is equal. It is applied
where the [target](targets.md) finds the result cheaper, and only if the file does not grow by a copy of large
shared weights. Dead ops and tensors are always removed (`remove_dead_code` in a trace), and equal buffers shared.

Wherever a rewrite does not give the same bits, and what it changes is quantized or is quantized further on, it
needs `--requantize`. An *opt-in* rule needs `--enable`. `circlefuse explain` says why a rule did not apply to a model.
"""


def _entry(rule: Rule) -> str:
    formula, _, details = (" ".join(part.split()).replace("|", "\\|") for part in rule.doc.partition("\n"))
    return f"| `{rule.name}`{' *(opt-in)*' if rule.opt_in else ''} | `{formula}` | {details} |"


def render() -> str:
    sections = [
        f"## {stage.name.capitalize()}\n\n| Rule | Formula | |\n|---|---|---|\n" + "\n".join(map(_entry, stage.rules))
        for stage in PIPELINE.stages
    ]
    return "\n\n".join([_INTRODUCTION.rstrip(), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
