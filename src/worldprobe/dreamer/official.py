"""Checkpoints of the official JAX implementation (github.com/danijar/dreamerv3), read without JAX."""

import math
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from worldprobe.dreamer.agent import Agent, agent_from, weight_shapes
from worldprobe.dreamer.architecture import Architecture
from worldprobe.errors import InputError

WEIGHTS = "agent.pkl"
# Earlier releases kept a whole run's state in one of these files.
OLDER_FILES = ("checkpoint.ckpt", "checkpoint.pkl")
SUPPORTED = (
    "worldprobe reads the layout of official commit e3f0224, with one 64 x 64 image, one discrete action and the "
    "default layers at any width. Train with that commit, or with `worldprobe dreamer train`."
)
_TRAINING_STATE = ("opt/", "retnorm/", "valnorm/", "advnorm/", "slowval_count/")
# Every official size has this many.
_LATENTS = 32
_LAYERS = {"act": "silu", "norm": "rms"}
# Settings that change what the networks compute, and leave no trace in the shapes of their weights.
_UNSEEN: dict[str, dict[str, Any]] = {
    "dyn.rssm": _LAYERS | {"unimix": 0.01},
    "enc.simple": _LAYERS | {"outer": False, "strided": False},
    "dec.simple": _LAYERS | {"outer": False, "strided": False},
    "rewhead": _LAYERS | {"output": "symexp_twohot"},
    "value": _LAYERS | {"output": "symexp_twohot"},
    "conhead": _LAYERS,
    "policy": _LAYERS,
}


class _ConfigLoader(yaml.SafeLoader):
    """The official code writes YAML 1.2, where 1e-20 is a number. To PyYAML it would be a string."""


_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _numeric_dtype(code: str, *flags: bool) -> np.dtype:
    if np.dtype(code).kind not in "biuf":
        raise _Refused(f"arrays of {np.dtype(code).name}")
    return np.dtype(code, copy=True)


class _Refused(pickle.UnpicklingError):
    pass


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and numeric arrays. It imports nothing, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_reconstruct" and module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return lambda *_: np.empty(0, np.int8)
        if (module, name) == ("numpy", "dtype"):
            return _numeric_dtype
        if (module, name) == ("numpy", "ndarray"):
            return None  # only ever an argument of _reconstruct
        raise _Refused(f"{module}.{name}")


def read_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _ArraysOnly(file).load()
    except _Refused as error:
        raise InputError(
            f"{path} asks for {error}, and only numeric numpy arrays are unpickled, since anything else can run code. "
            f"{SUPPORTED}"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:  # a broken pickle can raise nearly anything
        raise InputError(f"{path} is cut short, damaged or not a checkpoint. Copy it again from its source.") from error


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), _ConfigLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(
            f"{path} is not readable YAML. Restore it, or move it away to rely on the defaults."
        ) from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Restore it, or move it away to rely on the defaults.")
    return config


def read_official(path: Path) -> tuple[Agent, str | None, int, int]:
    """From an `agent.pkl`: the agent, its task if a `config.yaml` names one, and its steps and updates."""
    content = read_pickle(path)
    if not isinstance(content, dict) or not isinstance(content.get("params"), dict):
        found = f"the keys {_some(content)}" if isinstance(content, dict) else f"a {type(content).__name__}"
        raise InputError(f"{path} has an older or unknown layout: it holds {found}, and no `params`. {SUPPORTED}")
    arrays = {
        str(name): array for name, array in content["params"].items() if not str(name).startswith(_TRAINING_STATE)
    }
    config = _config_of(path)
    shapes = {name: getattr(array, "shape", ()) for name, array in arrays.items()}
    shape = _architecture(path, shapes, _setting(config, "agent.dyn.rssm.stoch", None))

    counters = content.get("counters", {})
    step_path = path.with_name("step.pkl")
    step = read_pickle(step_path) if step_path.exists() else counters.get("actions", 0)
    agent = agent_from(
        shape, {name: torch.from_numpy(np.require(array, np.float32, ["C", "W"])) for name, array in arrays.items()}
    )
    return agent, config.get("task"), int(step), int(counters.get("updates", 0))


def _config_of(path: Path) -> dict[str, Any]:
    """In a run folder the weights are ckpt/NAME/agent.pkl. A lone file may have its settings beside it."""
    folder = path.absolute().parent
    for place in [folder, folder.parent.parent] if folder.parent.name == "ckpt" else [folder]:
        if (place / "config.yaml").exists():
            config = read_config(place / "config.yaml")
            _require_default_layers(place / "config.yaml", config)
            return config
    return {}


def _architecture(path: Path, found: dict[str, tuple[int, ...]], latents: int | None) -> Architecture:
    """The widths, read off the weights' shapes, which must then be exactly those of such an agent."""
    names = weight_shapes(Architecture(2, 8, 8, 2, 2, 8)).keys()
    differences = [
        f"{verb} {_some(odd)}" for verb, odd in (("lacks", names - found), ("has", found.keys() - names)) if odd
    ]
    if not differences:
        stoch = math.prod(found["dyn/obslogit/bias"])
        if latents is None and (stoch % _LATENTS or stoch == _LATENTS):
            raise InputError(
                f"{path} has {stoch} latent units, and the weights do not say how they are grouped. "
                "Put the run's config.yaml beside it."
            )
        try:
            shape = _widths(found, latents or _LATENTS)
            differences = [
                f"has {name} of shape {found[name]}, not {wanted}"
                for name, wanted in weight_shapes(shape).items()
                if found[name] != wanted
            ]
        except (IndexError, ValueError, ZeroDivisionError):
            differences = ["has weights with other numbers of axes"]
    if differences:
        raise InputError(f"{path} has an older or unknown layout: it {'; it '.join(differences[:3])}. {SUPPORTED}")
    return shape


def _widths(found: dict[str, tuple[int, ...]], latents: int) -> Architecture:
    (actions, hidden), (deter, _) = found["dyn/dynin2/kernel"], found["dyn/dynin0/kernel"]
    stoch = found["dyn/obslogit/bias"][0]
    return Architecture(
        actions=actions,
        deter=deter,
        hidden=hidden,
        classes=stoch // latents,
        depth=found["enc/cnn0/bias"][0] // 2,
        units=found["rew/mlp/linear0/bias"][0],
        latents=latents,
        blocks=found["dyn/dyngru/kernel"][0],
    )


def _require_default_layers(path: Path, config: dict[str, Any]) -> None:
    for section, defaults in _UNSEEN.items():
        for name, default in defaults.items():
            if (value := _setting(config, f"agent.{section}.{name}", default)) != default:
                raise InputError(f"{path} sets agent.{section}.{name} to {value}, not {default}. {SUPPORTED}")


def _setting(config: Any, dotted: str, default: Any) -> Any:
    for key in dotted.split("."):
        if not isinstance(config, dict) or key not in config:
            return default
        config = config[key]
    return config


def _some(names: Iterable[object]) -> str:
    ordered = sorted(map(str, names))
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
