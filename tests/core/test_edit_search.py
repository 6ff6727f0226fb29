"""The choices that the causal tests of all studies share."""

import torch

from worldprobe.analysis import Jackknife
from worldprobe.core.causal.random_directions import unread_directions
from worldprobe.core.causal.search import EditSearch, EditTrial, why_control_hides
from worldprobe.core.claims import Contrast

OPENING = torch.arange(10) % 2 == 0


def search_over(successes):
    """`successes` has the cases in which each trial succeeds. The list that is returned counts the work."""
    asked = []

    def measure(trials, cases):
        asked.extend([int(cases.sum())] * len(trials))
        return {
            trial: torch.isin(cases.nonzero()[:, 0], torch.tensor(successes.get(trial, []), dtype=torch.long))
            for trial in trials
        }

    return EditSearch(measure, OPENING), asked


def test_the_two_best_edits_meet_the_remaining_cases_which_decide():
    search, asked = search_over(
        {EditTrial("lucky"): [0, 2, 4], EditTrial("good"): [0, 1, 2, 3, 5], EditTrial("poor"): [0, 7, 9]}
    )
    search.enter(["poor", "lucky", "good"])
    search.enter(["good"])
    search.finish([lambda _: True])
    assert search.ranked() == ["good", "lucky", "poor"]
    assert sum(asked) == 3 * 5 + 2 * 5
    met, effects = search.effects(EditTrial("good"))
    assert sorted(met[effects].tolist()) == [0, 1, 2, 3, 5]


def test_the_strongest_control_is_chosen_and_is_never_taken_for_an_edit():
    search, _ = search_over(
        {EditTrial("edit"): [0], EditTrial("edit", 4): [0, 2, 4], EditTrial("edit", 17): [0, 1, 2, 3]}
    )
    assert search.strongest_control("edit") == 17
    assert search.ranked() == ["edit"]


def test_an_edit_whose_control_does_as_much_is_not_called_useless():
    def obstacle(successes):
        rate = Jackknife.over(torch.arange(400)).rate(torch.arange(400) < successes)
        contrast = Contrast("random", rate, rate, 0.05)
        assert contrast.verdict == "not supported"
        return why_control_hides(contrast)

    assert "do about as much" in obstacle(200)
    assert obstacle(0) is None


def test_random_directions_are_orthonormal_unread_and_within_the_states_variation():
    states = torch.cat([torch.randn(300, 8), torch.ones(300, 4)], dim=1)
    weights = torch.randn(12, 2)
    directions = unread_directions(states, states @ weights, torch.arange(300) % 3, 2, torch.Generator().manual_seed(0))
    torch.testing.assert_close(directions @ directions.mT, torch.eye(2).expand(20, 2, 2), atol=1e-5, rtol=0)
    assert (directions @ weights).abs().max() < 1e-4
    assert directions[:, :, 8:].abs().max() < 1e-5
