"""Arguments and options that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from circlefuse.cli.declaring import Decorator, option, path_argument, together
from circlefuse.errors import UsageError
from circlefuse.limits import Limits, limited


def names(values: Iterable[str]) -> list[str]:
    """An option may be repeated, or hold several names with commas between them."""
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


def names_option(flag: str, metavar: str, help: str, section: str) -> Decorator:
    return option(flag, metavar, help, section, multiple=True, callback=lambda _, __, values: names(values))


def _set_limits(context: click.Context, _: Any, values: Iterable[str]) -> None:
    context.with_resource(limited(**dict(map(_limit, names(values)))))


def _limit(setting: str) -> tuple[str, float]:
    name, _, value = setting.partition("=")
    try:
        return name.strip().lower(), float(value)
    except ValueError:
        raise UsageError(f"--limit takes a name and a number, such as time=600, not {setting!r}") from None


_RULES, _VERIFICATION = "Rules", "Verification"
_TARGETS = "portable (the default), xnnpack, tflm, ethos-u55, ethos-u65, ethos-u85 or circle"
_LIMITS = ", ".join(f"{name}={value}" for name, value in Limits()._asdict().items())

model = path_argument("model", "MODEL")
output = option("--output -o", "FILE", "Where to write. The extension picks the format.", type=Path, required=True)
as_json = option("--json as_json", None, "Print JSON.")
limits = option(
    "--limit",
    "NAME=VALUE",
    f"Change a limit: {_LIMITS}. Memory is in GiB, and time in seconds.",
    multiple=True,
    callback=_set_limits,
    expose_value=False,
)

requantize = option("--requantize", None, "Quantized outputs need not stay bit-exact.", _RULES)
rule_files = option("--rules", "FILE.py", "Add your own rules.", _RULES, type=Path, multiple=True)
rule_choice = together(
    option("--target", "NAME", f"The runtime to optimize for: {_TARGETS}.", _RULES, default="portable"),
    requantize,
    names_option("--only", "RULE", "Run only this rule.", _RULES),
    names_option("--skip", "RULE", "Leave this rule out.", _RULES),
    names_option("--enable", "RULE", "Add an opt-in rule.", _RULES),
    rule_files,
)
max_rewrites = option("--max-rewrites", "N", "Stop after N rewrites, for bisecting.", _RULES, type=click.IntRange(0))

verify = option(
    "--verify/--no-verify", None, "Run the result against the source; on by default.", _VERIFICATION, default=True
)
verify_each = option("--verify-each", None, "Also run every rewrite by itself.", _VERIFICATION)
inputs = option("--inputs", "FILE.npz", "Samples to use instead of random probes.", _VERIFICATION, type=Path)
