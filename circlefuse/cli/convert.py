from pathlib import Path

from circlefuse.cli import options
from circlefuse.cli.declaring import command


@command("Change between TFLite and Circle.")
@options.model
@options.output
@options.limits
def convert(model: Path, output: Path) -> None:
    """Write a model as TFLite or Circle, rewriting nothing."""
    from circlefuse import api

    loaded = api.load(model)
    # Written afresh even in its own format, which aligns its buffers.
    api.save(loaded if loaded.frozen else loaded.copy(), output)
