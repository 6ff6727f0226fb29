"""What a study relies on in any subject."""

from functools import partial

import torch

import worldprobe as wp
from tests.contract.cases import noise
from worldprobe.analysis import Add
from worldprobe.core.subject import as_subject

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def where_read(case, change):
    return wp.Intervention(wp.Site(case.early, "read"), change)


def rows_at(case, site, *interventions):
    return case.subject.read_edited(case.examples, [site], interventions)[site]


def outputs(case, *interventions):
    return case.outputs(case.subject.run(case.examples, interventions))


def rows_that_differ(one, other):
    return ((one - other).abs().flatten(1).amax(dim=1) > 1e-3).tolist()


def test_a_row_is_the_networks_own_state(case):
    read = case.subject.read(case.examples)
    assert list(read) == case.subject.sites_of(case.examples)
    assert_close(read[case.early], torch.stack([states[case.read_at] for states in case.states]))


def test_a_row_does_not_depend_on_the_other_rows(case):
    whole = case.subject.read(case.examples)
    for rows in ([2, 0], [1]):
        assert_close(case.subject.read(case.examples.take(rows)), {site: whole[site][rows] for site in whole})


def test_what_is_stored_is_what_is_read(case, tmp_path):
    read = case.subject.read(case.examples)
    stored = case.subject.capture(case.examples, tmp_path / "model")
    assert_close({site: stored[site] for site in stored.sites}, read)


def test_an_edit_that_changes_nothing_leaves_the_outputs(case):
    assert_close(outputs(case, where_read(case, torch.clone)), outputs(case))


def test_edits_where_rows_are_read_change_those_rows_in_the_order_given(case):
    plain = rows_at(case, case.early)
    vector = noise(plain.shape[1])
    edited = rows_at(case, case.early, where_read(case, Add(vector)), where_read(case, torch.neg))
    assert_close(edited, -(plain + vector))
    assert_close(rows_at(case, case.early), plain)


def test_one_rows_edit_reaches_its_later_sites_and_outputs_and_no_other_rows(case):
    edit = where_read(case, [torch.clone, Add(3 * noise(case.states[0].shape[1])), torch.clone])
    assert rows_that_differ(rows_at(case, case.late, edit), rows_at(case, case.late)) == [False, True, False]
    assert rows_that_differ(outputs(case, edit), outputs(case)) == [False, True, False]


def test_trials_that_run_together_give_what_each_gives_alone(case):
    trials = [[], [where_read(case, torch.neg)], [where_read(case, torch.zeros_like)]]
    together = [case.outputs(one) for one in case.subject._run_each(case.examples, trials)]
    assert_close(together, [outputs(case, *trial) for trial in trials])


def test_a_twin_has_the_same_sites_and_weights_of_its_own(case):
    before = case.subject.read(case.examples)
    twins = [as_subject(case.subject.untrained(seed)) for seed in (0, 1)]
    first, second = (twin.read(case.examples) for twin in twins)
    assert {site: rows.shape for site, rows in first.items()} == {site: rows.shape for site, rows in before.items()}
    assert all(rows_that_differ(first[case.early], before[case.early]))
    assert all(rows_that_differ(first[case.early], second[case.early]))
    assert len({str(one.key) for one in (case.subject, *twins)}) == 3
    assert_close(case.subject.read(case.examples), before)


def test_reading_and_editing_leave_the_random_state(case):
    before = torch.get_rng_state()
    case.subject.read(case.examples)
    outputs(case, where_read(case, torch.neg))
    assert torch.equal(torch.get_rng_state(), before)
