"""A neural-network accelerator for FPGAs whose weight width is a run-time dial.

    model = bitdial.quantize(module_or_path, calibration)
    with bitdial.connect("sim") as device:
        y = device.load(model).run(x, bits=4)

Each name is imported on first use, so that running a model never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bitdial_spec.dependencies import explain_missing_packages

if TYPE_CHECKING:
    from bitdial_driver import BitdialWarning as BitdialWarning
    from bitdial_driver import Device as Device
    from bitdial_driver import Net as Net
    from bitdial_driver import Policy as Policy
    from bitdial_driver import Stats as Stats
    from bitdial_spec.config import Config as Config
    from bitdial_spec.errors import BitdialError as BitdialError
    from bitdial_spec.model.boundary import ImageOptions as ImageOptions

    from .data.pictures import read_pictures as read_pictures
    from .devices import connect as connect
    from .energy.costs import Costs as Costs
    from .energy.estimate import estimate_energy as estimate_energy
    from .energy.switching import compare_switching as compare_switching
    from .evaluate.compare import find_difference as find_difference
    from .fine_tuning import Trainable as Trainable
    from .fine_tuning import finetune as finetune
    from .model import Model as Model
    from .model import load as load
    from .model import quantize as quantize
    from .report import write_report as write_report

_HOMES = {
    "BitdialError": "bitdial_spec.errors",
    "BitdialWarning": "bitdial_driver",
    "Config": "bitdial_spec.config",
    "Costs": ".energy.costs",
    "Device": "bitdial_driver",
    "ImageOptions": "bitdial_spec.model.boundary",
    "Model": ".model",
    "Net": "bitdial_driver",
    "Policy": "bitdial_driver",
    "Stats": "bitdial_driver",
    "Trainable": ".fine_tuning",
    "compare_switching": ".energy.switching",
    "connect": ".devices",
    "estimate_energy": ".energy.estimate",
    "find_difference": ".evaluate.compare",
    "finetune": ".fine_tuning",
    "load": ".model",
    "quantize": ".model",
    "read_pictures": ".data.pictures",
    "write_report": ".report",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_packages():
        return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
