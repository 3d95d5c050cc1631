"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from circlefuse.errors import UsageError

_RULES = "Rules"
_VERIFICATION = "Verification"

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A TFLite or Circle model.", readable=False)]
Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="FILE", help="Where to write. The extension picks the format.", readable=False
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_TARGETS = "portable, xnnpack, tflm, ethos-u55, ethos-u65, ethos-u85 or circle"
Target = Annotated[
    str, typer.Option(metavar="NAME", help=f"The runtime to optimize for: {_TARGETS}.", rich_help_panel=_RULES)
]
Requantize = Annotated[
    bool, typer.Option("--requantize", help="Quantized outputs need not stay bit-exact.", rich_help_panel=_RULES)
]
Only = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Run only this rule.", rich_help_panel=_RULES)]
Skip = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Leave this rule out.", rich_help_panel=_RULES)]
Enable = Annotated[list[str] | None, typer.Option(metavar="RULE", help="Add an opt-in rule.", rich_help_panel=_RULES)]
RuleFiles = Annotated[
    list[Path] | None,
    typer.Option("--rules", metavar="FILE.py", help="Add your own rules.", readable=False, rich_help_panel=_RULES),
]
MaxRewrites = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Stop after N rewrites, for bisecting.", rich_help_panel=_RULES)
]

Verify = Annotated[bool, typer.Option(help="Run the result against the source.", rich_help_panel=_VERIFICATION)]
VerifyEach = Annotated[
    bool, typer.Option("--verify-each", help="Also run every rewrite by itself.", rich_help_panel=_VERIFICATION)
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FILE.npz", help="Samples to use instead of random probes.", rich_help_panel=_VERIFICATION),
]


def names(values: list[str] | None) -> list[str]:
    """An option may be repeated, or hold several names with commas between them."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def pairs(values: list[str] | None, option: str, form: str, *, split_last: bool = False) -> dict[str, str]:
    """An option that is repeated, each time with KEY=VALUE. With `split_last`, it is the key that may hold a "="."""
    found: dict[str, str] = {}
    for text in values or ():
        key, equals, value = text.rpartition("=") if split_last else text.partition("=")
        if not equals or not (key or split_last):
            raise UsageError(f"{option} takes {form}, not {text!r}")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{option} is given twice for {key!r}")
    return found
