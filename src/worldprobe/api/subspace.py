"""A learned subspace on its own, with no run folder."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from worldprobe.api.networks import subject_and_examples
from worldprobe.core.context import Context
from worldprobe.core.controls import Control
from worldprobe.core.controls import untrained as untrained_control
from worldprobe.core.interchange import Interchange
from worldprobe.core.study import Study
from worldprobe.core.subspace import Subspace, SubspaceSearch, search_subspace, sites_to_search, tested_subspace
from worldprobe.core.task_loss import Loss, task_loss
from worldprobe.errors import InputError, as_list, checked_seed, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.fitting import fitting_on


@cpu_by_default
def fit_subspace(
    network: Any,
    inputs: Any,
    truth: Mapping[str, Any],
    loss: Loss,
    *,
    target: str | None = None,
    sites: Iterable[int | str] | int | str | None = None,
    ranks: Iterable[int] | int | None = None,
    mask: Any = None,
    groups: Any = None,
    split: Any = None,
    time: Any = None,
    spans: Any = None,
    axes: Mapping[str, str] | None = None,
    seed: int = 0,
    untrained: Callable[[], nn.Module] | None = None,
    controls: bool = True,
    steps: int = SubspaceSearch.steps,
    batch_size: int = SubspaceSearch.batch_size,
) -> Subspace:
    """Learn a subspace of the activations through which a target controls the outputs (distributed alignment search).

    In a *swap*, one example's activations within the subspace are replaced by those of another example, its *donor*.
    The subspace is trained so that the outputs then fit the donor's value of the target. The network's weights do not
    change. Validation examples choose the site and the rank, and the scores are on test examples.

    Args:
        network: A `torch.nn.Module`, a model from `load_model`, or a hub id.
        inputs: The network's inputs for n examples, in any form that `examine` takes.
        truth: A dict from the name of each known quantity, or target, to its true values, as for `examine`.
        loss: A function of (the network's outputs, a dict of true values) that returns each example's loss.
        target: The name of the target that is swapped. By default it is the first.
        sites: The submodules, variables or layers to choose among. By default they are found as in `examine`.
        ranks: The numbers of dimensions to choose among. By default they are the rank of the target's linear probe, and
            two and four times that.
        mask: (n, steps), True at the steps to score. By default those are all but padding. The network does not get it.
        groups: A label for each example. Examples with the same label stay in one split, and count as one in the
            intervals. Different groups are taken to be independent, so `range(n)` declares that all examples are.
        split: "train", "validation", "test" or "unused" for each example. By default 60%, 15% and 25% are drawn.
        time: A number or a date for each example, if the examples were recorded one after another. They are then split
            into blocks of time, and not at random.
        spans: For a language model, a range of characters (start, end) for each text. The swap is made at all tokens in
            that range. By default it is made at each text's last token.
        axes: Only for a site whose tensor's axes cannot be found by running the network. It maps the site to the names
            of its axes in order, each "examples", "steps", "units" or "places", as in {"rnn": "steps examples units"}.
        seed: The seed of the split, the probes and the controls.
        untrained: A function that returns the same architecture with new random weights, for the untrained controls. By
            default the network is copied, and the copy's weights are initialised again.
        controls: Whether random subspaces, and the same search on an untrained copy of the network, are scored too.
        steps: The most steps of Adam in each search.
        batch_size: The number of swaps in each of those steps.

    Returns:
        A `Subspace`, with its site, its basis (d, rank) and its scores.

    Examples:
        >>> wp.fit_subspace(net, X, {"position": Y}, loss, sites="1", ranks=2).basis.shape
        torch.Size([32, 2])
    """
    if isinstance(spans, Mapping):
        raise InputError("A subspace is swapped in one span. Give `spans` as one (start, end) for each text.")
    seed = checked_seed(seed)
    search = SubspaceSearch(None if ranks is None else as_list(ranks), steps, batch_size)
    data = {"mask": mask, "groups": groups, "split": split, "time": time, "sites": sites, "untrained": untrained}
    with (
        subject_and_examples(network, inputs, truth, seed=seed, spans=spans, axes=axes, **data) as (subject, examples),
        tempfile.TemporaryDirectory() as store,
        fitting_on(subject.device),
    ):
        target = next(iter(examples.truth)) if target is None else target
        require_known("target", target, examples.truth)
        twins = {"untrained": Control(untrained_control, "twin")} if controls else {}
        study = Study("subspace", examples, controls=twins, experiments={}, claims={})
        context: Context = Context(study, subject, Path(store), seed)
        swaps = Interchange(context.model, target, task_loss(context, loss))
        if not swaps.moves_the_loss:
            raise InputError(f"The loss does not depend on {target}. Give one that reads truth[{target!r}].")
        if controls:
            return tested_subspace(swaps, search, sites_to_search(swaps), context)
        found = search_subspace(swaps, search, sites_to_search(swaps))
        return Subspace(
            found.site, found.basis, {"model": swaps.scores(swaps.losses("test", found.site, [found.basis])[0])}
        )
