"""Fetches a pretrained model by its timm name, with the preprocessing that its configuration states."""

import difflib
import logging
import math
from typing import Any, NamedTuple

from torch import nn

from bitdial_spec.dependencies import require_modules
from bitdial_spec.errors import BitdialError
from bitdial_spec.host.operations import Numbers
from bitdial_spec.model.boundary import ImageOptions

from .tracing import first_line

log = logging.getLogger(__name__)

MAX_WAIT = 600
"""In seconds, for the hub's answer about a file. Far longer limits overflow in its client."""


class HubModel(NamedTuple):
    module: nn.Module
    settings: dict[str, Any]
    """timm's data configuration."""
    classes: tuple[str, ...]

    @property
    def shape(self) -> Numbers:
        return tuple(self.settings["input_size"])

    def image_options(self, shape: Numbers) -> ImageOptions:
        """Returns the preprocessing for an input of this shape, which need not be the usual one."""
        mode, kept = self.settings["crop_mode"], self.settings["crop_pct"]
        if mode == "border" or kept > 1:
            log.info("timm pads pictures for this model. They are cropped to the centre instead.")
        return ImageOptions(
            resize=math.floor(max(shape[1:]) / min(kept, 1)),
            squash=mode == "squash",
            interpolation="bilinear" if self.settings["interpolation"] == "bilinear" else "bicubic",
            mean=tuple(map(float, self.settings["mean"])),
            std=tuple(map(float, self.settings["std"])),
        )


def load_timm(name: str) -> HubModel:
    """Returns the model, whose weights timm downloads and caches. It reads only tensors from them."""
    require_modules("timm")
    import timm
    from huggingface_hub import constants

    if ":" not in name and not timm.is_model(name):
        alike = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        offer = f"; the nearest names are {', '.join(alike)}" if alike else "; timm.list_models() names them"
        raise BitdialError(f"timm has no model called {name!r:.100}{offer}")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_WAIT)
    try:
        module = timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub's client and timm fail in many ways.
        raise BitdialError(f"cannot fetch the weights of timm:{name}: {first_line(error):.300}") from error
    return HubModel(module, timm.data.resolve_model_data_config(module), _class_names(module))


def _class_names(module: Any) -> tuple[str, ...]:
    """Returns the names in the model's configuration, or else ImageNet's if it was trained on that."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if isinstance(names := module.pretrained_cfg.get("label_names"), list | tuple):
        return tuple(map(str, names))
    if not (subset := infer_imagenet_subset(module)):
        return ()
    info = ImageNetInfo(subset)
    return tuple(info.index_to_description(index).partition(",")[0] for index in range(info.num_classes()))
