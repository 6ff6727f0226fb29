"""Checkpoints of the official JAX implementation (github.com/danijar/dreamerv3), read without JAX."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from worldprobe.dreamer.networks.agent import Agent, agent_from, weight_shapes
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.pickles import read_pickle
from worldprobe.errors import InputError

WEIGHTS = "agent.pkl"
# At commit f8817c4 a whole run's state is one file, with the same networks under the key `agent`.
WHOLE_RUN = "checkpoint.pkl"
# Releases before that have other networks.
OLDER_FILE = "checkpoint.ckpt"
SUPPORTED = (
    "worldprobe reads the layouts of official commits e3f0224 and f8817c4, with one 64 x 64 image, one discrete "
    "action and the default layers at any width. Train with one of them, or with `worldprobe dreamer train`."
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


def official_files(folder: Path) -> list[Path]:
    """The files of weights in a run folder or in one of its parts, oldest first."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    # With `--script parallel`, the agent, the logger and the replay each have a folder under ckpt.
    for place in (folder / "ckpt", folder / "ckpt/agent", folder / "agent", folder):
        if found := _finished(place, WEIGHTS):
            return found
    return [folder / WHOLE_RUN] if (folder / WHOLE_RUN).exists() else []


def _finished(place: Path, name: str) -> list[Path]:
    """Official folders are named by their time, and marked once they are complete."""
    return sorted(mark.with_name(name) for mark in place.glob("*/done") if mark.with_name(name).exists())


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
    """Reads a file of weights. Returns the agent, its task if a `config.yaml` names one, its steps and its updates."""
    content = read_pickle(path)
    step = None
    if isinstance(content, dict) and isinstance(content.get("agent"), dict) and "params" in content["agent"]:
        step = content.get("step")
        content = content["agent"]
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
    if step is None:
        step = _step_beside(path.absolute())
    if step is None:
        step = counters.get("actions", 0) * _steps_an_action(config)
    agent = agent_from(
        shape, {name: torch.from_numpy(np.require(array, np.float32, ["C", "W"])) for name, array in arrays.items()}
    )
    return agent, config.get("task"), int(step), int(counters.get("updates", 0))


def _step_beside(path: Path) -> int | None:
    """With `--script parallel` the logger counts the steps. It saves them as often as the agent, by its own clock."""
    if path.with_name("step.pkl").exists():
        return read_pickle(path.with_name("step.pkl"))
    if path.with_name("logger.pkl").exists():
        return read_pickle(path.with_name("logger.pkl"))["step"]
    agents = _finished(path.parent.parent, WEIGHTS) if path.parent.parent.name == "agent" else []
    steps = _finished(path.parent.parent.parent / "logger", "step.pkl")
    partner = dict(zip(reversed(agents), reversed(steps), strict=False)).get(path)
    return read_pickle(partner) if partner else None


def _steps_an_action(config: dict[str, Any]) -> int:
    """The counter `actions` counts calls of the policy, each of which acts in several environments."""
    environments = _setting(config, "run.envs", 1)
    if config.get("script") != "parallel":
        return environments
    batch = _setting(config, "run.actor_batch", -1)
    return batch if batch > 0 else max(1, environments // 2)


def _config_of(path: Path) -> dict[str, Any]:
    """In a run folder the weights are in ckpt/NAME or ckpt/agent/NAME. A lone file may have its settings beside it."""
    folder = path.absolute().parent
    runs = [above.parent for above in folder.parents[:2] if above.name == "ckpt"]
    for place in [folder, *runs]:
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
    actions, hidden = found["dyn/dynin2/kernel"]
    deter, _ = found["dyn/dynin0/kernel"]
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
