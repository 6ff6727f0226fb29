"""The revision that is asked for is the only one whose files are fetched and whose code runs."""

import subprocess
import sys

import pytest
import transformers

import worldprobe as wp
from tests.language.hub import Repository, edit_json
from tests.tiny import save_tiny

CODE = {
    "settings.py": """
class Config(transformers.LlamaConfig):
    model_type = "revised"
transformers.AutoConfig.register("revised", Config, exist_ok=True)
""",
    "network.py": """
from .settings import Config
class Model(transformers.LlamaForCausalLM):
    config_class = Config
    branch = BRANCH
""",
}


def with_own_code(folder, branch, ran):
    save_tiny(folder)
    for name, code in CODE.items():
        note = f"BRANCH = {branch!r}\npathlib.Path({str(ran)!r}, BRANCH).touch()\n"
        (folder / name).write_text("import pathlib\nimport transformers\n" + note + code)
    classes = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "network.Model"}
    edit_json(folder / "config.json", model_type="revised", auto_map=classes)
    return folder


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A folder in which each revision's code leaves a file when it is imported."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(transformers.CONFIG_MAPPING, "_extra_content", {})
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    (tmp_path / "ran").mkdir()
    return tmp_path / "ran"


@pytest.mark.thorough
def test_only_the_requested_revision_is_fetched_and_run(hub, ran, tmp_path):
    repository = Repository(**{name: with_own_code(tmp_path / name, name, ran) for name in ("main", "audited")})
    hub(repository)
    options = {"revision": "audited", "trust_remote_code": True}
    lm = wp.load_model("someone/model", **options)
    assert (lm.model.branch, lm.revision) == ("audited", repository.commits["audited"])
    wp.spatial("someone/model", preset="smoke", experiments="objects", out=tmp_path / "run", **options)
    assert [path.name for path in ran.iterdir()] == ["audited"]
    assert {branch for branch, _ in repository.fetched} == {"audited"}
    # One process, as a worker of a sweep is, may load both in turn.
    assert wp.load_model("someone/model", trust_remote_code=True).model.branch == "main"
    assert wp.load_model("someone/model", **options).model.branch == "audited"


def test_a_folder_is_never_recorded_as_a_revision_that_it_is_not_at(ran, tmp_path):
    folder = with_own_code(tmp_path / "model", "audited", ran)
    with pytest.raises(wp.InputError, match="is a folder, and is loaded as it stands"):
        wp.load_model(folder, revision="audited", trust_remote_code=True)

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", folder, *identity, *words], check=True, capture_output=True)

    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "one"], ["tag", "audited"]):
        git(*words)
    with_own_code(folder, "main", ran)
    git("commit", "-am", "two")
    with pytest.raises(wp.InputError, match="Check that revision out there"):
        wp.load_model(folder, revision="audited", trust_remote_code=True)
    git("checkout", "audited")
    assert wp.load_model(folder, revision="audited", trust_remote_code=True).model.branch == "audited"
    assert [path.name for path in ran.iterdir()] == ["audited"]
