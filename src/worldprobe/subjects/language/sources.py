"""A model's files, at one commit of the hub or in a folder, and the code that builds it from them."""

import json
import logging
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import is_peft_available
from transformers.utils.hub import cached_file, extract_commit_hash

from worldprobe.errors import InputError
from worldprobe.subjects.language.refusals import NOT_CAUSAL, explained

log = logging.getLogger("worldprobe")

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText)


@dataclass(frozen=True)
class ModelSource:
    """Get one from `find_source`. If it is a PEFT adapter, `base` is the model that it adapts."""

    name: str
    commit: str | None
    trust_remote_code: bool
    base: "ModelSource | None" = None

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> str | None:
        """Returns the path of the model's file of this `name`, or None if it has none."""
        return _optional_file(self.name, name, self.commit)

    def has(self, file: str) -> bool:
        return self.file(file) is not None

    def _own_class(self, auto_class: type) -> Any:
        """The class that the model's own code gives for `auto_class`, or None.

        The auto classes remember such a class for the rest of the process, and may hand it out for another revision.
        """
        settings, _ = PreTrainedConfig.get_config_dict(self.name, revision=self.commit)
        reference = settings.get("auto_map", {}).get(auto_class.__name__)
        if not (reference and self.trust_remote_code):
            return None
        repository, _, member = reference.rpartition("--")
        if repository not in ("", self.name):
            log.warning("%s takes %s from the newest revision of %s.", self.name, member, repository)
        return get_class_from_dynamic_module(reference, self.name, revision=self.commit)

    @cached_property
    def config(self) -> Any:
        return (self._own_class(AutoConfig) or AutoConfig).from_pretrained(self.name, **self.options)

    @cached_property
    def model_class(self) -> Any:
        """The model's own class, or an auto class."""
        config = self.config
        if config.is_encoder_decoder or any("MaskedLM" in architecture for architecture in config.architectures or ()):
            raise InputError(NOT_CAUSAL.format(self.name))
        for auto_class in _AUTO_CLASSES:
            if own := self._own_class(auto_class):
                return add_generation_mixin_to_remote_model(own)
            if type(config) in auto_class._model_mapping:
                return auto_class
            if auto_class.__name__ in getattr(config, "auto_map", ()):
                raise ValueError("It needs trust_remote_code.")
        raise InputError(NOT_CAUSAL.format(self.name))

    def shell(self) -> Any:
        """The model with no weights."""
        build = getattr(self.model_class, "from_config", None) or self.model_class._from_config
        with torch.device("meta"):
            return build(self.config, **({"trust_remote_code": False} if self.model_class in _AUTO_CLASSES else {}))

    def processor(self) -> Any:
        """Loads the processor of a vision-language model."""
        if self.base and not (self.has("processor_config.json") or self.has("preprocessor_config.json")):
            return self.base.processor()
        with explained(self.name):
            return transformers.AutoProcessor.from_pretrained(self.name, **self.options)

    def tokenizer(self) -> Any:
        if self.base and not self.has("tokenizer_config.json"):
            return self.base.tokenizer()
        return transformers.AutoTokenizer.from_pretrained(self.name, config=(self.base or self).config, **self.options)


def find_source(name: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """A branch or tag is resolved to its commit once, and every file then comes from that commit."""
    if Path(name).is_dir():
        _require_checked_out(name, revision)
    elif name.startswith((".", "~")) or Path(name).is_absolute():
        raise InputError(f"There is no folder {name}. Give a hub id, or a folder written by save_pretrained.")
    with explained(name):
        adapter = _optional_file(name, _ADAPTER_CONFIG, revision)
        if adapter and not is_peft_available():
            raise InputError(f"{name} is a PEFT adapter. Run: pip install 'worldprobe[peft]'")
        # transformers itself applies an adapter that lies beside a whole model.
        if not adapter or _optional_file(name, _CONFIG, revision):
            commit = extract_commit_hash(cached_file(name, _CONFIG, revision=revision), None)
            return ModelSource(name, commit, trust_remote_code)
        settings = json.loads(Path(adapter).read_bytes())
    try:
        if not (base_name := settings.get("base_model_name_or_path")):
            raise InputError("It names none.")
        base = find_source(base_name, settings.get("revision"), trust_remote_code)
    except InputError as error:
        raise InputError(
            f"{name} is a PEFT adapter, and its base model did not open. {error} "
            f"The base is set by base_model_name_or_path in its {_ADAPTER_CONFIG}."
        ) from error
    return ModelSource(name, extract_commit_hash(adapter, None), trust_remote_code, base)


def _optional_file(name: str, file: str, revision: str | None) -> str | None:
    return cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def _require_checked_out(folder: str, revision: str | None) -> None:
    """transformers ignores the revision of a folder, which would then be recorded and not run."""
    if revision is None or revision == Path(folder).resolve().name:  # The hub's cache names its folders by commit.
        return
    if Path(folder, ".git").exists():
        command = ["git", "-C", folder, "rev-parse", "HEAD", f"{revision}^{{commit}}"]
        commits = subprocess.run(command, capture_output=True, text=True)
        if commits.returncode == 0 and len(set(commits.stdout.split())) == 1:
            return
    elif revision == "main":
        return
    raise InputError(
        f"{folder} is a folder, and is loaded as it stands, which is not as revision {revision}. "
        "Check that revision out there, or give the model's hub id, or leave out --revision."
    )
