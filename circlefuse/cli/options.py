"""The arguments and options that several commands take, each as the type of a command's parameter.

Paths are declared with `readable=False`: the API opens them itself, and says in one line what is wrong with one.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from circlefuse.errors import UsageError
from circlefuse.limits import Limits, limited

RULES, VERIFICATION = "Rules", "Verification"
TARGETS = "portable, xnnpack, gpu, tflm, ethos-u55, ethos-u65, ethos-u85, circle, or a FILE.py that defines one"
_LIMITS = ", ".join(f"{name}={value}" for name, value in Limits()._asdict().items())


def names(values: Iterable[str]) -> list[str]:
    """The names given to an option, which may be repeated or hold several with commas between them."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def pairs(values: Iterable[str], flag: str, form: str, *, split_last: bool = False) -> dict[str, str]:
    """An option that is repeated, each time with KEY=VALUE. With `split_last`, it is the key that may hold a "="."""
    found: dict[str, str] = {}
    for text in values:
        key, equals, value = text.rpartition("=") if split_last else text.partition("=")
        if not equals or not (key or split_last):
            raise UsageError(f"{flag} takes {form}, not {text!r}")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{flag} is given twice for {key!r}")
    return found


def _set_limits(context: Context, values: list[str]) -> list[str]:
    """Hold the limits for as long as the command runs, so that it need not pass them on."""
    if not context.resilient_parsing:  # a shell is completing a line that may be half typed
        context.with_resource(limited(**dict(map(_limit, names(values)))))
    return values


def _limit(setting: str) -> tuple[str, float]:
    name, _, value = setting.partition("=")
    try:
        return name.strip().lower(), float(value)
    except ValueError:
        raise UsageError(f"--limit takes a name and a number, such as time=600, not {setting!r}") from None


def target_option(help: str, section: str | None = None) -> object:
    return Option(metavar="NAME", help=help, autocompletion=_target_names, rich_help_panel=section)


def _target_names() -> list[str]:
    from circlefuse.targets import TARGETS

    return list(TARGETS)


def _rule_names() -> list[str]:
    from circlefuse.api.settings import all_rules

    return [rule.name for rule in all_rules().rules]


def _rule_option(help: str) -> object:
    return Option(metavar="RULE", help=help, callback=names, autocompletion=_rule_names, rich_help_panel=RULES)


Model = Annotated[Path, Argument(metavar="MODEL", help="A TFLite or Circle file.", readable=False)]
First = Annotated[Path, Argument(metavar="A", help="The first model.", readable=False)]
Second = Annotated[Path, Argument(metavar="B", help="The model to compare with it.", readable=False)]
Output = Annotated[
    Path,
    Option("--output", "-o", metavar="FILE", help="Where to write. The extension picks the format.", readable=False),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Limit = Annotated[
    list[str],
    Option(
        metavar="NAME=VALUE",
        help=f"Change a limit: {_LIMITS}. Memory is in GiB, and time in seconds.",
        callback=_set_limits,
    ),
]

Target = Annotated[str, target_option(f"The runtime to optimize for: {TARGETS}.", RULES)]
Requantize = Annotated[
    bool, Option("--requantize", help="Quantized outputs need not stay bit-exact.", rich_help_panel=RULES)
]
StripNames = Annotated[bool, Option("--strip-names", help="Leave the names of inner tensors out of the file.")]
NoNewOps = Annotated[
    bool, Option("--no-new-ops", help="Keep to the source's kinds and versions of op.", rich_help_panel=RULES)
]
RuntimeVersion = Annotated[
    str | None,
    Option(metavar="X.Y", help="The oldest LiteRT that must run the model, such as 2.11.", rich_help_panel=RULES),
]
WithoutOp = Annotated[
    list[str],
    Option(metavar="KIND", help="A kind of op that the target lacks.", callback=names, rich_help_panel=RULES),
]
Only = Annotated[list[str], _rule_option("Run only this rule.")]
Skip = Annotated[list[str], _rule_option("Leave this rule out.")]
Enable = Annotated[list[str], _rule_option("Add a rule that is opt-in, or off for the target.")]
RuleFiles = Annotated[
    list[Path], Option(metavar="FILE.py", help="Add your own rules.", readable=False, rich_help_panel=RULES)
]

Verify = Annotated[bool, Option(help="Run the result against the source.", rich_help_panel=VERIFICATION)]
Labels = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="The right class of each sample of --inputs.", readable=False, rich_help_panel=VERIFICATION
    ),
]
MaxAccuracyDrop = Annotated[
    float | None,
    Option(metavar="POINTS", help="A larger drop, in percentage points, is a mismatch.", rich_help_panel=VERIFICATION),
]
Inputs = Annotated[
    Path | None,
    Option(
        metavar="FILE.npz",
        help="Samples to use instead of random inputs.",
        readable=False,
        rich_help_panel=VERIFICATION,
    ),
]
