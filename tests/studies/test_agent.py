import crafter
import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from tests.marks import thorough
from tests.simulated_agent import (
    SUBJECTS,
    Episodes,
    Held,
    Integrator,
    Walks,
    render,
    truth_of,
    verdicts_of,
    walks,
    wander,
)
from worldprobe.core.loop import run_experiment
from worldprobe.papers.agent.experiments.conditions import papers_frames, with_history
from worldprobe.papers.agent.study import CLAIMS
from worldprobe.papers.agent.targets import MOVE_ACTIONS, MOVES, baselines_of, circular_shift, targets_of


def measured(subject, experiment):
    return run_experiment(*subject.study(), experiment).table()


def supported_of(subject, titles=CLAIMS):
    return {claim for claim, found in verdicts_of(subject, titles).items() if found["verdict"] == "supported"}


def test_a_planted_path_integrator_earns_every_claim():
    assert supported_of(Integrator(seed=0)) == set(CLAIMS)


@pytest.mark.thorough
def test_unrelated_walks_earn_no_claim():
    assert supported_of(Walks(seed=0), [claim for claim in CLAIMS if "steerable" not in claim]) == set()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("bystander", "position"),
        thorough("mirror", "time"),
        ("folded", "position"),
        ("counter", "position"),
    ],
)
@pytest.mark.thorough
def test_an_impostor_is_decodable_and_earns_no_false_claim(name, target):
    false_claims = [claim for claim in CLAIMS if claim not in SUBJECTS[name].true_claims]
    assert supported_of(SUBJECTS[name](seed=0), [f"{target}_decodable", *false_claims]) == {f"{target}_decodable"}


class Guesser(Integrator):
    """Its world carries it east. It holds its position, and yet draws that from its clock alone."""

    width = 16

    def walk(self, episodes, seed):
        rows = wander(episodes, seed)
        return rows.assign(x=rows["x"] + rows["episode_step"] // 2 - 14)

    def shown(self, deter):
        held = super().shown(deter)
        guess = (held[:, 2:3] - self.truth[:, 2].mean()) * self.truth[:, [0, 2]].T.cov()[0, 1]
        return torch.cat([guess, torch.zeros_like(guess), held[:, 2:]], dim=1)


def test_position_is_not_called_used_where_only_the_time_that_goes_with_it_is():
    found = verdicts_of(Guesser(seed=0), ["position_causal", "position_steerable", "time_steerable"])
    assert found["time_steerable"]["verdict"] == "supported"
    assert found["position_causal"]["verdict"] != "supported"
    assert found["position_steerable"]["verdict"] == "not supported"
    rises = {one["name"]: one["value"] for one in found["position_causal"]["figures"] if one["metric"] == "extra_error"}
    assert rises["with nothing held"] > 0.1 > abs(rises["the model"])


@pytest.mark.thorough
def test_an_erasure_is_kept_up_where_the_dream_would_restore_the_target():
    class Restoring(Integrator):
        """Each imagined state takes its position afresh from a copy, which is no site."""

        width = 16

        def imagine(self, start, actions, steps, visit):
            # Its `stoch` is noise that tells the moments apart.
            moment = torch.cdist(start["stoch"].double(), self.states["stoch"].double()).argmin(dim=1)
            states = [visit("deter", self.deter[moment], step) for step in range(1, len(actions) + 1)]
            return torch.stack([render(self.shown(states[step - 1])) for step in steps])

    found = verdicts_of(Restoring(seed=0), ["position_causal"])["position_causal"]
    assert (found["verdict"], found["site"]) == ("supported", "all steps of deter"), found["sentence"]


def test_only_a_model_of_the_world_stops_at_a_wall():
    def advances(subject):
        rows = measured(subject, "blocked").query("condition == 'model' and metric == 'advance'")
        return rows.set_index("item")["value"][["free", "blocked"]].tolist()

    assert advances(Integrator(seed=0)) == pytest.approx([1, 0], abs=0.15)
    free, blocked = advances(SUBJECTS["counter"](seed=0))
    assert free == pytest.approx(blocked, abs=0.1)
    assert blocked > 0.25


def test_each_checkpoint_gets_its_own_verdict():
    subject = Integrator(seed=0)
    early = Held({"deter": walks(subject.rows, 16, torch.Generator().manual_seed(1))})
    early.checkpoint, subject.earlier = 0, [early]
    verdict = run_experiment(*subject.study(), "blocked").verdicts["position_blocked"]
    first, last = verdict["over_training"]
    assert (first["checkpoint"], first["verdict"] != "supported") == (0, True)
    assert (last["checkpoint"], last["verdict"], last["effect"]) == (1, "supported", verdict["effect"])


def test_too_few_episodes_settle_nothing():
    verdicts = run_experiment(*Integrator(seed=0, episodes=40).study(), "steer").verdicts
    assert verdicts["time_causal"]["verdict"] == "inconclusive"
    assert "10 test episodes are too few" in verdicts["time_causal"]["sentence"]


def test_unrelated_walks_seem_to_hold_position_only_when_rows_are_split_at_random():
    table = measured(Walks(seed=0, episodes=30), "protocols")
    scores = table.query("site == 'deter' and item == 'position' and variant == 'with_history'").set_index("split")
    assert scores.at["rows", "value"] > 0.9
    assert scores.at["episodes", "value"] < 0.05


def test_planted_units_are_ranked_first_and_suffice():
    subject = Integrator(seed=1, episodes=60)
    subject.deter = (subject.deter @ subject.basis.T).roll(7, 1)
    findings = run_experiment(*subject.study(), "neurons")
    units = [one for one in findings.exhibits["units"] if (one["site"], one["item"]) == ("deter", "position")]
    assert {one["unit"] for one in units[:2]} == {7, 8}
    along = np.array(units[0]["bins"])[:, units[0]["unit"] - 7]
    assert np.corrcoef(along, units[0]["activity"])[0, 1] > 0.95
    scores = findings.table().query("site == 'deter' and item == 'position' and units == 2").set_index("condition")
    assert scores.at["model", "value"] > 0.9 > 0.6 > scores.at["random", "value"]


def test_an_integrator_has_the_geometry_and_unrelated_move_codes_do_not():
    class Exact(Integrator):
        width, blur = 4, 0.0

    class Labels(Exact):
        def code(self):
            return targets_of(self.rows)["move"].encoded

    def cosines(subject, source):
        table = measured(subject, "moves").query("condition == 'model' and space == 'raw' and source == @source")
        return table.groupby(["experiment", "metric"])["value"].mean()

    exact, labels = cosines(Exact(seed=0, episodes=60), "changes"), cosines(Labels(seed=0, episodes=60), "means")
    assert exact.tolist() == pytest.approx([1, 0, 1, 0], abs=0.03)
    assert [labels["inverse", "cosine"], labels["orthogonal", "cosine"]] == pytest.approx([1 / 3, -1 / 3])


def test_scores_agree_with_scikit_learn():
    rows = wander(20, seed=0)
    split = with_history(Episodes(rows, truth_of(rows)), 0)
    truth = split.truth["position"].encoded
    guess = truth + torch.randn(truth.shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 5])
    scores = split.truth["position"].scores(guess, split.test, split.jackknife)
    ours = {(column or "position", metric): one.value for (column, metric), one in scores.items()}
    truth, guess = truth[split.test], guess[split.test]
    assert ours["position", "r2"] == pytest.approx(r2_score(truth, guess), abs=1e-5)
    assert ours["y", "mae"] == pytest.approx(mean_absolute_error(truth[:, 1], guess[:, 1]), abs=1e-5)
    assert ours["position", "rmse"] == pytest.approx(root_mean_squared_error(truth.ravel(), guess.ravel()), abs=1e-5)


def test_splits_keep_episodes_whole_and_have_their_shares():
    rows = wander(40, seed=0)
    by_episode, by_row = (make(Episodes(rows, truth_of(rows)), 0) for make in (with_history, papers_frames))
    parts = [set(rows["episode"][part.numpy()]) for part in (by_episode.train, by_episode.validation, by_episode.test)]
    assert [len(part) for part in parts] == [24, 6, 10]
    assert by_row.test.float().mean() == pytest.approx(0.2, abs=1e-3)


def test_the_null_borrows_a_whole_other_episode_and_tells_no_time():
    rows = wander(300, seed=0)
    groups = torch.tensor(rows["episode"].to_numpy() % 2)
    lent = rows.iloc[circular_shift(rows, groups, torch.Generator().manual_seed(0))].reset_index()
    assert (lent["episode"] != rows["episode"]).all()
    assert (lent["episode"] % 2 == rows["episode"] % 2).all()
    assert (lent.groupby(rows["episode"])["episode"].nunique() == 1).all()
    assert abs(lent["episode_step"].corr(rows["episode_step"])) < 0.1


def test_targets_and_baselines_stay_within_an_episode():
    rows = wander(3, seed=0)
    targets, implied = targets_of(rows), baselines_of(rows)["actions"]["position"]
    episode = rows[rows["episode"] == 1]
    place, steps = episode[["x", "y"]], dict(zip(MOVE_ACTIONS, MOVES.values(), strict=True))
    assert np.array_equal(targets["displacement 4"].encoded[episode.index], place - place.shift(4).fillna(32))
    assert np.array_equal(implied[episode.index], np.cumsum([(0, 0), *episode["action"].map(steps)[:-1]], 0))
    assert [crafter.constants.actions[action] for action in MOVE_ACTIONS] == [f"move_{name}" for name in MOVES]
