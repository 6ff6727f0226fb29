"""A scan on its own, with no run folder."""

import copy
from typing import Any

from worldprobe.core.dataset import Dataset
from worldprobe.core.layouts import tensors_in
from worldprobe.core.scan import Scan, Search, scan_targets
from worldprobe.core.splits import warn_of_leaks
from worldprobe.errors import InputError, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.fitting import fitting_device, fitting_on
from worldprobe.subjects.arrays import finite_blocks, open_arrays


@cpu_by_default
def scan(activations: Any, dataset: Dataset, *, probe: str | Search = "ridge", **labels: Any) -> dict[str, Scan]:
    """For each target of `dataset`, a `probe` ("ridge", "mlp" or a search) at every site of the `activations`.

    They are in any form that `probe` takes, with a row for each row of the dataset. The `labels` name the scores.
    Tensors on a GPU are probed there.

    Examples:
        >>> wp.scan({"noise": torch.randn(400, 16), "code": X}, data)["position"].site
        'code'
    """
    if not isinstance(dataset, Dataset):
        raise InputError("Give the truth as a dataset: scan(activations, Dataset(inputs, truth={name: values})).")
    arrays = copy.copy(open_arrays(activations, len(dataset)))
    warn_of_leaks(dataset._split, dataset.clusters)
    for site in dataset.sites or ():
        require_known("site", site, arrays.sites, " in the activations")
    arrays.sites = tuple(dataset.sites or arrays.sites)
    for site in arrays.sites:
        for _ in finite_blocks(arrays, site, dataset.train | dataset.validation | dataset.test):
            pass
    first = next(iter(tensors_in(activations).values()), None)
    with fitting_on(fitting_device() if first is None or first.is_cpu else first.device):
        return scan_targets(arrays, dataset, probe, labels)
