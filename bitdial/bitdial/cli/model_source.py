"""Reads the float model that a command line names: a file, a timm model, or code that makes a module."""

import functools
import importlib
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bitdial_golden.frontend import cut, import_model
from bitdial_golden.graph import Graph
from bitdial_spec.errors import BitdialError


def read_source(source: Path | None, module: str | None, weights: Path | None) -> Path | torch.nn.Module:
    if (source is None) == (module is None):
        raise BitdialError(
            "name either a model (an ONNX, TFLite or .pt2 file, or timm:NAME), or --module FILE.py:NAME"
        )
    if source:
        if weights:
            raise BitdialError(f"--weights goes with --module; {source} has its own")
        return source
    network = make_module(str(module))
    if weights:
        load_weights(network, weights)
    return network


def import_source(source: Any, shapes: Sequence[tuple[int, ...]], outputs: Sequence[str] = ()) -> Graph:
    """Returns the float graph, up to any `outputs`.

    `shapes` has one sample's shape for each input. It may be empty for a model that states them.
    """
    if not shapes and isinstance(source, torch.nn.Module):
        raise BitdialError("a PyTorch model needs the shape of one sample, as in --input-shape 3,224,224")
    example = tuple(np.zeros((1, *shape), np.float32) for shape in shapes)
    return import_model(cut(source, outputs or None), example or None)


def make_module(reference: str) -> torch.nn.Module:
    """Runs the code named by `FILE.py:NAME` or `package.module:NAME`, and returns its module.

    `NAME` is a module, or a class or function that makes one without arguments.
    """
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise BitdialError(f"--module takes FILE.py:NAME or package.module:NAME, not {reference!r}")
    is_file = home.endswith(".py")
    if is_file and not os.path.isfile(home):
        raise BitdialError(f"there is no file {home}")
    sys.path.append(os.path.dirname(os.path.abspath(home)) if is_file else os.getcwd())
    try:
        names = (
            runpy.run_path(home, run_name=Path(home).stem) if is_file else vars(importlib.import_module(home))
        )
        first, *rest = name.split(".")
        if first not in names:
            raise BitdialError(f"{home} does not define {first}")
        found = functools.reduce(getattr, rest, names[first])
        module = found if isinstance(found, torch.nn.Module) else found()
    except BitdialError:
        raise
    except (Exception, SystemExit) as error:  # This is the user's own code, so it may raise anything.
        raise BitdialError(f"{reference} raised {type(error).__name__}: {error}") from error
    if not isinstance(module, torch.nn.Module):
        raise BitdialError(f"{reference} is or returns a {type(module).__name__}, not a torch.nn.Module")
    return module


def load_weights(module: torch.nn.Module, path: Path) -> None:
    """Loads a `state_dict` into the module, reading only tensors. Every parameter must be in the file."""
    from safetensors.torch import load_file

    try:
        state: Any = (
            load_file(path)
            if path.suffix.lower() == ".safetensors"
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except OSError as error:
        raise BitdialError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # Unpickling fails in many ways.
        raise BitdialError(
            f"{path} is damaged or holds more than tensors; save model.state_dict(), not the model"
        ) from error
    for key in "state_dict", "model_state_dict", "model":
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict):
        raise BitdialError(f"{path} holds a {type(state).__name__}, not a state_dict")
    if not any(key.startswith("module.") for key in module.state_dict()):  # Saved from DataParallel.
        state = {str(key).removeprefix("module."): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise BitdialError(f"{path} does not fit the module: {' '.join(str(error).split()):.300}") from error
