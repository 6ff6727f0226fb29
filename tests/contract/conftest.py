from functools import cache

import pytest
import torch

from tests.contract.cases import ADAPTERS, SUBJECTS, vision_tower
from tests.marks import thorough_except


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Builds a case once, with seeded weights."""

    @cache
    def built(kind):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            return kind(tmp_path_factory.mktemp(kind.__name__))

    return built


@pytest.fixture(params=thorough_except(SUBJECTS, *(kind for kind in SUBJECTS if kind is not vision_tower)))
def case(request, build):
    """Of any subject."""
    return build(request.param)


@pytest.fixture(params=ADAPTERS)
def adapted(request, build):
    """The case of a `NetworkSubject` whose early site has steps."""
    return build(request.param)
