"""Explains a package that is not installed, which is normal on a board's host and on Python 3.15."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator

from .errors import BitdialError

COCOTB_PYTHON = (3, 14)
"""The newest Python that cocotb has a build for. The markers in pyproject.toml say the same."""

_PACKAGES = {
    "PIL": "pillow",
    "cocotb_tools": "cocotb",
    "cocotbext": "cocotbext-axi",
    "rattler": "py-rattler",
    "serial": "pyserial",
    "sklearn": "scikit-learn",
}
"""The name that pip knows a package by, for modules that are called something else."""


class MissingPackageError(BitdialError, ModuleNotFoundError):
    """Names a missing package and the remedy. Code that catches a failed import catches this too."""

    def __init__(self, module: str) -> None:
        super().__init__(module)
        self.name = module

    def __str__(self) -> str:
        module = str(self.name).partition(".")[0]
        package = _PACKAGES.get(module, module.replace("_", "-"))
        if package.startswith("cocotb") and sys.version_info[:2] > COCOTB_PYTHON:
            return (
                f"this needs {package}, and cocotb has no build for Python 3.{sys.version_info[1]}. "
                f"Install bitdial on Python 3.{COCOTB_PYTHON[1]}: `make install` in a clone of bitdial "
                "gets one if need be, and makes .venv/bin/bitdial"
            )
        if package == "timm":
            return 'this needs the package timm; `pip install ".[timm]"` in a clone of bitdial installs it'
        return (
            f"this needs the package {package}, which is not installed. The light install for a board's host "
            "only runs models on a board; `pip install .` in a clone of bitdial installs the rest"
        )


def require_modules(*modules: str) -> None:
    """Raises `MissingPackageError` for the first module that is not installed. Imports none of them."""
    for module in modules:
        if module not in sys.modules and not importlib.util.find_spec(module):
            raise MissingPackageError(module)


@contextlib.contextmanager
def explain_missing_packages() -> Iterator[None]:
    """Raises `MissingPackageError` in place of Python's own error for an import that fails in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        if isinstance(error, BitdialError) or not error.name:
            raise
        raise MissingPackageError(error.name) from None
