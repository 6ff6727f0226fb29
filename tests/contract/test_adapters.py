"""What every adapter promises of its sites and positions."""

from collections import defaultdict
from functools import partial

import pytest
import torch

import worldprobe as wp
from tests.contract import cases
from tests.contract.cases import noise
from worldprobe.analysis import Add
from worldprobe.analysis.changes import ByRow
from worldprobe.subjects.language.checking import tree_fault

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def batch_of(case):
    """The examples, as the adapter takes them."""
    return case.subject.encode(case.steps)


def states_given_to_changes(case, dataset, position):
    """For each row, the states (m, d) that its change is given. A row whose change never ran is left out."""
    given = defaultdict(list)

    def keep(row, states):
        given[row].append(states.detach().clone())
        return states

    changes = [partial(keep, row) for row in range(len(dataset))]
    case.subject.run(dataset, [wp.Intervention(wp.Site(case.early, position), changes)])
    return [torch.cat(given[row]) for row in sorted(given)]


def test_each_site_is_visited_in_order_once_a_step_with_its_declared_shape(adapted):
    network, batch, steps = adapted.subject.network, batch_of(adapted), defaultdict(lambda: defaultdict(list))
    sites = batch.sites or network.sites()
    assert list(sites) == list(network.sites())
    sites = {site: info for site, info in sites.items() if info.part_of is None}

    def visit(site, states, first, examples=None):
        examples = range(batch.count) if examples is None else examples
        assert (len(states), states.shape[2:]) == (len(examples), sites[site].pooling.shape)
        for example in examples:
            steps[example][site] += range(first, first + states.shape[1])
        return states

    with torch.no_grad():
        network.forward(batch, list(sites), visit)
    for example in range(batch.count):
        assert list(steps[example]) == list(sites)
        for site, info in sites.items():
            real = torch.ones(1, dtype=torch.bool) if info.stream is None else batch.masks[info.stream][example]
            visited = steps[example][site]
            assert visited == list(range(len(visited)))
            assert real.nonzero().max() < len(visited) <= len(real)


def test_a_dataset_of_steps_has_each_real_step_and_no_padding(adapted):
    leading = adapted.subject.info(adapted.early, batch_of(adapted)).leading
    expected = torch.cat([states[leading:] for states in adapted.states])
    assert_close(adapted.subject.read(adapted.steps)[adapted.early], expected)


@pytest.mark.parametrize("position", [1, -1, -3])
def test_a_number_is_the_same_step_in_a_dataset_of_examples_and_of_steps(adapted, position):
    expected = [states[position, None] for states in adapted.states]
    assert_close(states_given_to_changes(adapted, adapted.steps, position), expected)
    if adapted.own_steps is None:
        assert_close(states_given_to_changes(adapted, adapted.examples, position), expected)


def test_no_position_means_every_real_step(adapted):
    dataset = adapted.examples if adapted.own_steps is None else adapted.steps
    assert_close(torch.cat(states_given_to_changes(adapted, dataset, None)), torch.cat(adapted.states))


def test_an_edit_carries_on_to_the_next_step_only_at_a_carried_site(adapted):
    subject, site = adapted.subject, adapted.early
    info, vector = subject.info(site, batch_of(adapted)), noise(adapted.states[0].shape[1])
    edit = wp.Intervention(wp.Site(site, 2), Add(vector))
    moved = subject.read_edited(adapted.steps, [site], [edit])[site] - subject.read(adapted.steps)[site]
    step = torch.cat([torch.arange(info.leading, len(states)) for states in adapted.states])
    assert_close(moved[step == 2], vector.expand(3, -1))
    assert moved[step < 2].abs().max() < 1e-4
    assert (moved[step == 3].abs().amax(dim=1) > 1e-3).tolist() == [info.carried] * 3


def test_an_edit_can_be_trained(adapted):
    """The gradient of a resumed pass is held to a finite difference, at a site of any kind."""
    site, rows = wp.Site(adapted.early, "read"), torch.tensor([0, 2])
    vectors = noise(2, adapted.states[0].shape[1]).requires_grad_()
    resumed = adapted.outputs(adapted.subject._resumed(adapted.examples, site)(rows, ByRow(Add, vectors)))
    edit = wp.Intervention(site, [Add(vector) for vector in vectors.detach()])
    assert_close(resumed.detach(), adapted.outputs(adapted.subject.run(adapted.examples.take(rows), [edit])))
    (gradient,) = torch.autograd.grad(resumed.square().sum(), vectors)
    assert gradient.isfinite().all()
    assert gradient.abs().amax(dim=1).min() > 0


@pytest.mark.parametrize(
    ("position", "message"),
    [("nonsense", "no span 'nonsense'"), (99, "no position 99"), (-99, "no position -99"), (1.5, "no position 1.5")],
)
def test_a_position_that_is_not_there_is_refused(adapted, position, message):
    edit = wp.Intervention(wp.Site(adapted.early, position), torch.neg)
    for dataset in (adapted.examples, adapted.steps):
        with pytest.raises(wp.InputError, match=message):
            adapted.subject.run(dataset, [edit])


@pytest.mark.parametrize("site", ["nowhere", 99])
def test_a_site_that_is_not_there_is_refused(adapted, site):
    with pytest.raises(wp.InputError, match=f"no (site|layer) '?{site}"):
        adapted.subject.run(adapted.examples, [wp.Intervention(wp.Site(site), torch.neg)])
    with pytest.raises(wp.InputError, match=f"no (site|layer) '?{site}"):
        adapted.subject.read(adapted.examples.replace(sites=[site]))


@pytest.mark.parametrize("change", [lambda states: states[:, :1], lambda states: None])
def test_a_change_that_returns_another_shape_is_refused(adapted, change):
    with pytest.raises(wp.InputError, match="Return their like"):
        adapted.subject.run(adapted.examples, [wp.Intervention(wp.Site(adapted.early, "read"), change)])


@pytest.mark.parametrize("count", [2, 4])
def test_changes_for_another_number_of_rows_are_refused(adapted, count):
    with pytest.raises(wp.InputError, match=f"has {count} changes, for 3 rows"):
        adapted.subject.run(adapted.examples, [wp.Intervention(wp.Site(adapted.early, "read"), [torch.neg] * count)])


@pytest.mark.parametrize("position", [None, 1, "read", "middle"])
def test_the_prefix_tree_equals_plain_hooks_at_every_site(build, position):
    tree, plain = build(cases.prefix_tree).subject, build(cases.plain_hooks).subject
    assert tree_fault(tree.lm, 16) is None
    dataset, sites = wp.Dataset(cases.TEXTS, spans={"middle": [(4, 11)] * 3}, at="mean"), list(plain.sites)
    edits = [wp.Intervention(wp.Site(site, position), torch.neg) for site in (0, "1.attention", "2.head.3", "2.mlp", 3)]
    with torch.no_grad():
        assert_close(dict(tree.read_edited(dataset, sites, edits)), plain.read_edited(dataset, sites, edits))
        assert_close(tree.run(dataset, edits), plain.run(dataset, edits))


def test_a_span_of_an_encoders_text_is_the_tokens_of_those_characters(build):
    case = build(cases.text_encoder)
    dataset = case.examples.replace(spans={"middle": [(4, 10), (4, 10), (4, 11)]})
    assert_close(states_given_to_changes(case, dataset, "middle"), [states[2:4] for states in case.states])
