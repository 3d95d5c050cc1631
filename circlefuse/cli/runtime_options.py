"""The options that name a delegate or an accelerator, and those of tuning."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from circlefuse.cli.options import pairs
from circlefuse.errors import UsageError

if TYPE_CHECKING:
    from circlefuse.verify.runtimes import Runtime

_DELEGATES = "Delegates"
_TUNING = "Tuning"

Delegate = Annotated[
    str | None, typer.Option(metavar="LIBRARY", help="Run on this external delegate.", rich_help_panel=_DELEGATES)
]
DelegateOptions = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="An option for the delegate.", rich_help_panel=_DELEGATES)
]
Accelerator = Annotated[
    str | None, typer.Option(metavar="npu|gpu", help="Run on this LiteRT accelerator.", rich_help_panel=_DELEGATES)
]
AcceleratorOptions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="backend=npu|gpu|cpu for the NPU; precision=float16|float32 for the GPU.",
        rich_help_panel=_DELEGATES,
    ),
]

Tune = Annotated[
    bool, typer.Option("--tune", help="Keep doubtful rewrites only if they measure faster.", rich_help_panel=_TUNING)
]
MaxMemory = Annotated[
    str | None,
    typer.Option(metavar="BYTES", help="The most SRAM, arena or activations, such as 384K.", rich_help_panel=_TUNING),
]

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def runtimes(
    delegate: str | None,
    delegate_options: list[str] | None,
    accelerator: str | None,
    accelerator_options: list[str] | None,
) -> "list[Runtime]":
    from circlefuse.verify import accelerators, delegates

    chosen: list[Runtime] = []
    for flag, kind, name, options in (
        ("--delegate", delegates.Delegate, delegate, delegate_options),
        ("--accelerator", accelerators.Accelerator, accelerator, accelerator_options),
    ):
        if name is not None:
            chosen.append(kind(name, pairs(options, f"{flag}-option", "KEY=VALUE")))
        elif options:
            raise UsageError(f"{flag}-option needs {flag}")
    return chosen


def byte_count(size: str | None) -> int | None:
    """K, M and G are powers of 1024, as SRAM is sold."""
    if size is None:
        return None
    parts = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", size.strip().lower())
    if parts is None:
        raise UsageError(f"--max-memory takes a size such as 400000, 384K or 1.5M, not {size!r}")
    return int(float(parts[1]) * _UNITS[parts[2]])
