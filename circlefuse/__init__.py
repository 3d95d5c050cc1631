"""A verifying optimizer for TFLite and Circle models. docs/python.md lists the public names."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from circlefuse import errors
from circlefuse.errors import *  # noqa: F403

__version__ = "0.1.0"

if TYPE_CHECKING:
    from circlefuse.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # The API needs numpy, which `circlefuse --help` should not wait for.
        if name == "__all__":
            return [*import_module("circlefuse.api").__all__, *errors.__all__]
        if not name.startswith("_") and not find_spec(f"{__name__}.{name}"):
            api = import_module("circlefuse.api")
            if name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'circlefuse' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
