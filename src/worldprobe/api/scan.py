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
    """Fit a probe for each target of a dataset to each of several arrays of activations. Nothing is written to disk.

    Each array is called a site. The dataset's validation rows choose the best site, and its test rows give the scores.
    No control is run and no verdict is given: `examine` and `probe` do that.

    Args:
        activations: One array (n, d), a dict of them by site, a file of arrays, a `Recorder`, or the result of
            `capture`. Each array has a row for each row of the dataset. Tensors on a GPU are probed there.
        dataset: A `Dataset` with the true values and the split.
        probe: "ridge", "mlp", or a search from `worldprobe.analysis`, such as a `RidgeSearch`.
        **labels: Extra columns for the scores, for when a study logs them in its table of measurements.

    Returns:
        A `Scan` for each target, by the target's name.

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
