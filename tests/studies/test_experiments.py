"""Each experiment on planted truth, beside a subject or a control that lacks it."""

import numpy as np
import pytest
import torch

from tests.marks import thorough
from tests.simulated import (
    NUMBER,
    PLACES,
    WIDTH,
    OneHopSums,
    Planted,
    Simulated,
    WordSums,
    context_of,
    edits_of,
    study_of,
    verdict_of,
)
from tests.space import SPACE
from worldprobe.core.loop import run_experiment
from worldprobe.papers.spatial.experiments.use.steering_vectors import steering_cases
from worldprobe.papers.spatial.presets import default_layers
from worldprobe.store.activations import in_memory

QUIET = 0.05
STEERED_LAYER = 2


class Spatial(Planted):
    """Also holds composed relations and objects' places, and answers from the state at the question's end."""

    def signal(self, table, rows, antonyms):
        if table not in ("composed", "mentions"):
            return super().signal(table, rows, antonyms)
        signs = rows["read"].map({"second": -1, "first mention": 0}).fillna(1).to_numpy()[:, None]
        return signs * rows[["x", "y", "z"]].to_numpy() @ self.frame("antonyms" if antonyms else "space")

    def believed(self, row, edits):
        at_the_end = [edit for edit in edits if edit.start > row.word_start + len("behind")]
        if not at_the_end:
            return super().believed(row, edits)
        codes = PLACES @ self.frame("space")
        state = torch.from_numpy(0.4 * codes[NUMBER[row.side]] + self.vector((row.first, row.second)) / 5)[None]
        for edit in at_the_end:
            state = edit.change(state) if edit.layer == STEERED_LAYER else state
        return int((codes @ state[0].numpy()).argmax())

    def loss(self, dataset, trials):
        def one(trial, row):
            return 1.0 + sum(float(edit.change.vector.norm()) for edit in edits_of(dataset, trial, row))

        return torch.tensor([[one(trial, row) for row in range(len(dataset))] for trial in trials])

    def logit_directions(self, texts, starts):
        return torch.from_numpy(np.array([self.vector(text[at:]) for text, at in zip(texts, starts, strict=True)]))


class HoldsAtOnePlace(Simulated):
    """Layer 2 holds the scene at one place, and all else is noise."""

    def __init__(self, seed, place):
        super().__init__(seed, QUIET)
        self.place = place

    def capture(self, dataset, prefix):
        noise, rows = super().capture(dataset, prefix), dataset.rows
        held = torch.zeros_like(noise[2])
        if (self.place == "examples") == (dataset.table == "primed"):
            read = {"mention": "still", "examples": "question"}.get(self.place, self.place)
            held[:, :3] = torch.tensor(rows[["x", "y", "z"]].to_numpy() * (rows[["read"]] == read).to_numpy())
        for end in rows[(rows["read"] == "end") & (self.place == "end")].itertuples():
            objects = rows[(rows["scene"] == end.scene) & (rows["read"] == "still")].sort_values("first_named")
            held[end.Index, : 3 * len(objects)] = torch.tensor(objects[["x", "y", "z"]].to_numpy().flatten())
        return in_memory(rows, {layer: noise[layer] + (layer == 2) * held for layer in noise}, "plain")


def measure(subject, experiment):
    """Returns a look-up of the measurements by a query."""
    table = run_experiment(*study_of(subject, [STEERED_LAYER]), experiment).table().query("experiment != 'claims'")
    return lambda query, column="value": table.query(query)[column]


@pytest.fixture(scope="module")
def planted():
    return Spatial(0, QUIET)


def test_the_papers_layers_are_scaled():
    assert default_layers(28) == [8, 16, 24]
    assert default_layers(32) == [9, 18, 27]
    assert default_layers(1) == [1]


def test_every_probe_reads_the_relation_and_none_reads_shuffled_labels(planted):
    found = measure(planted, "decode")
    assert set(found("variant == 'paper'", "probe")) == {"softmax", "mlp", "least_squares", "ridge"}
    assert found("condition == 'model'").min() > 0.95
    assert found("condition == 'shuffled' and item == 'all'").max() < 0.3


@pytest.mark.thorough
def test_opposites_are_opposed_and_axes_orthogonal(planted):
    inverse, orthogonal = measure(planted, "inverse"), measure(planted, "orthogonal")
    # Three axes cannot fit six one-hot targets, and least squares, with no penalty, fits the rest to the noise.
    model = "condition == 'model' and space == 'pca' and source != 'least_squares'"
    assert inverse(f"{model} and metric == 'cosine'").min() > 0.95
    assert inverse("condition == 'model' and metric == 'boundary_accuracy'").min() > 0.95
    assert inverse("condition == 'shuffled' and metric == 'boundary_accuracy'").max() < 0.65
    assert inverse("condition == 'shuffled' and metric == 'frame_margin'").max() < 0.4
    assert orthogonal(f"{model} and metric == 'angle'").between(80, 100).all()
    assert orthogonal("condition == 'shuffled' and metric == 'absolute_cosine' and space == 'pca'").max() > 0.2


@pytest.mark.thorough
def test_word_sums_compose_only_where_the_phrase_holds_its_parts(planted):
    world, words = measure(planted, "compose"), measure(WordSums(0, QUIET), "compose")
    means = "condition == 'model' and item == 'all' and source == 'means' and space == 'raw'"
    assert world(f"{means} and metric == 'cosine'").min() > 0.95
    assert world(f"{means} and metric == 'wrong_cosine'").max() < 0.6
    assert world(f"{means} and metric == 'identified'").min() == 1
    assert words(f"{means} and metric == 'cosine' and variant == 'paper'").min() > 0.7
    assert words(f"{means} and metric == 'cosine' and variant != 'paper'").max() < 0.3
    code = "variant == 'code' and item == 'all' and metric == 'cosine' and space == 'pca' and condition =="
    assert world(f"{code} 'model'").min() > 0.95 > world(f"{code} 'shuffled'").max() + 0.2


@pytest.mark.thorough
def test_objects_mirror_only_if_each_holds_its_own_side(planted):
    found = measure(planted, "objects")
    later = "condition == 'model' and tokens in ['first', 'second']"
    assert found(f"{later} and metric in ['cosine', 'purity']").min() > 0.95
    assert found("condition == 'model' and tokens == 'first mention' and metric == 'purity'").max() < 0.5
    assert found("condition == 'model' and metric == 'mirror_cosine'").min() > 0.95
    # Where both objects merely carry the relation's word forward, they lie on the same side.
    assert measure(WordSums(0, QUIET), "objects")("condition == 'model' and metric == 'mirror_cosine'").max() < -0.5


@pytest.mark.thorough
def test_axes_carry_to_other_wordings_and_not_to_antonyms(planted):
    found = measure(planted, "wording")
    assert found("condition == 'model' and item != 'other antonyms'").between(0.9, 1.1).all()
    assert measure(planted, "further")("condition == 'untrained' and item in ['over', 'higher']").abs().max() < 0.3
    assert found("condition == 'model' and item == 'other antonyms'").item() < 0.3


def test_binding_tells_the_same_scene_from_the_same_words(planted):
    found = measure(planted, "binding")
    assert found("condition == 'model' and metric == 'accuracy' and probe == 'ridge'").min() > 0.95
    assert found("condition == 'embeddings' and variant == 'layers' and item == 'all'").max() < 0.6
    assert found("condition == 'model' and item == 'same scene' and space == 'probe'").min() > 0.9
    assert found("condition == 'model' and item == 'same words' and space == 'probe'").max() < -0.9
    assert found("condition == 'embeddings' and item == 'same words' and space == 'raw'").min() > 0.8


@pytest.mark.thorough
def test_far_offsets_and_moves_are_read_from_positions_and_not_from_sums(planted):
    world, sums = measure(planted, "scenes"), measure(OneHopSums(0, QUIET), "scenes")
    baseline = sums("condition == 'one_hop' and variant == 'still' and hops == '3'").item()
    assert world("condition == 'model' and variant == 'still'").min() > 0.95
    assert 0.3 < sums("condition == 'model' and variant == 'still' and hops == '3'").item() < baseline + 0.02 < 0.9
    assert world("condition == 'shuffled' and variant == 'still'").max() < 0.05
    assert world("condition == 'model' and metric == 'share_followed'").item() == pytest.approx(1, abs=0.1)
    assert world("metric == 'r2'", "high").max() <= 1


@pytest.mark.parametrize("place", ["statement", thorough("mention"), thorough("end"), "question", thorough("examples")])
def test_a_scene_is_found_at_the_one_place_and_layer_that_hold_it(place):
    context = context_of(HoldsAtOnePlace(0, place))
    found = verdict_of(context, "relational")
    assert (found["verdict"], found["site"]) == ("supported", 2)
    assert found["measurements"][0]["tokens"] == place and found["measurements"][0]["value"] > 0.95


def test_a_probes_answers_are_scored_as_the_models_are(planted):
    found = measure(planted, "scenes")
    answers = "variant == 'answers' and tokens == 'question'"
    assert found(f"{answers} and condition == 'model' and probe == 'ridge'").min() > 0.95
    assert found(f"{answers} and probe == 'answers'").max() == 0
    assert found(f"{answers} and condition == 'guess' and hops == '1'").item() == pytest.approx(1 / 6)


@pytest.mark.thorough
def test_each_control_chooses_its_own_strength():
    class Overshoots(Spatial):
        """Its answer word's direction is the relation's, and works only where it is pushed gently."""

        def logit_directions(self, texts, starts):
            return torch.from_numpy(PLACES @ self.frame("space") + self.frame("gentle")[0])

        def believed(self, row, edits):
            pushes = [edit.change.vector for edit in edits if edit.layer == STEERED_LAYER]
            along = [float(push.double() @ torch.from_numpy(self.frame("gentle")[0])) for push in pushes]
            if any(0.05 < one < 0.15 for one in along):
                return int((PLACES @ self.frame("space") @ pushes[0].numpy()).argmax())
            return NUMBER[row.side] if any(one > 0.15 for one in along) else super().believed(row, edits)

    found = measure(Overshoots(0, QUIET), "steer")
    tuned = "variant == 'tuned' and metric == 'success' and item == 'all' and condition =="
    assert found(f"{tuned} 'answer_word'").item() > 0.95
    assert found(f"{tuned} 'answer_word'", "strength").item() < found(f"{tuned} 'model'", "strength").item()


def test_the_readings_name_the_choice_that_matters():
    class Mentions(Spatial):
        """Steered at every token of an open prompt, it brings up the target's word, but not as its answer."""

        def generate(self, dataset, trials, max_new_tokens, is_complete):
            def output(row, edits):
                if not edits or edits[0].start or "So" in dataset.inputs[row]:
                    return " there."
                return f" there. {SPACE.relations[(PLACES @ frame @ edits[0].change.vector.numpy()).argmax()].word}"

            frame = self.frame("space")
            return [[output(row, edits_of(dataset, trial, row)) for row in range(len(dataset))] for trial in trials]

    found, tested = measure(Mentions(0, QUIET), "readings"), "split == 'test' and metric == 'success' and item == 'all'"
    works = "prompt == 'open' and tokens == 'every' and match == 'anywhere'"
    assert len(found(f"{tested} and condition == 'model'")) == 18
    assert found(f"{tested} and {works} and condition == 'model'").item() == 1
    assert found(f"{tested} and {works} and condition == 'random'").item() < 0.4
    assert found(f"{tested} and not ({works})").max() == 0


def test_steering_at_every_token_names_the_relations_that_follow():
    class Upright(Spatial):
        """Steered at every token, it answers with the target if that is above or below, and else with no relation."""

        def generate(self, dataset, trials, max_new_tokens, is_complete):
            def output(edits):
                if not edits or edits[0].start:
                    return " there."
                relation = SPACE.relations[(PLACES @ frame @ edits[0].change.vector.numpy()).argmax()]
                return f" {relation.word}." if relation.name in ("above", "below") else " there."

            frame = self.frame("space")
            return [[output(edits_of(dataset, trial, row)) for row in range(len(dataset))] for trial in trials]

    found = measure(Upright(0, QUIET), "steer_every")
    tested = "split == 'test' and metric == 'success' and match == 'answer'"
    steered = f"{tested} and condition == 'model'"
    by_target = dict(zip(found(steered, "item"), found(steered), strict=True))
    assert by_target == pytest.approx(dict.fromkeys(SPACE.names, 0) | {"above": 1, "below": 1, "all": 1 / 3})
    assert found(f"{tested} and condition == 'unsteered'").max() == 0
    matched = f"{tested} and condition == 'random_matched'"
    for setting in ("site", "strength"):
        assert found(matched, setting).tolist() == found(steered, setting).tolist()
    assert found(f"{matched} and item == 'all'").item() < 0.2


def test_steering_finds_the_layer_that_is_used_and_its_controls_fail(planted):
    found = measure(planted, "steer")
    tuned = "variant == 'tuned' and metric == 'success' and item == 'all'"
    assert found(f"{tuned} and condition == 'model'", "site").item() == STEERED_LAYER
    assert found(f"{tuned} and condition == 'model'").item() > 0.95
    assert found(f"{tuned} and condition != 'model'").max() < 0.2
    assert found("variant == 'dose' and condition == 'model' and metric == 'success'").is_monotonic_increasing
    assert found("variant == 'dose' and condition == 'model' and metric == 'damage'").diff().min() > 0


def test_steering_cases_are_distinct_and_never_ask_for_the_stated_relation(planted):
    context = context_of(planted)
    cases = steering_cases(context, "test", 100)
    assert cases["target"].value_counts().to_dict() == dict.fromkeys(SPACE.names, 100)
    assert not cases.duplicated(["text", "target"]).any()
    assert (cases["target"] != cases["relation"]).all()
    assert {*cases["first"], *cases["second"]} <= set(context.shared.corpus.objects["test"])


def test_an_edit_that_changes_one_word_is_no_edit_of_the_scene(planted):
    world, words = measure(planted, "edit"), measure(WordSums(0, QUIET), "edit")
    statement = "split == 'test' and tokens == 'statement' and metric == 'success'"
    assert world(f"{statement} and condition == 'model'").min() > 0.95
    assert world(f"{statement} and condition == 'random'").max() < 0.1
    assert words(f"{statement} and condition == 'model' and item == 'first'").min() > 0.95
    assert words(f"{statement} and condition == 'model' and item == 'both'").max() == 0


def test_erasure_costs_answers_only_where_they_are_read_from_the_subspace(planted):
    excess = "metric == 'lost_beyond_random'"
    assert measure(planted, "erase")(excess).min() > 0.4
    assert measure(OneHopSums(0, QUIET), "erase")(excess).abs().max() == 0


@pytest.mark.parametrize("experiment", ["edit", "erase"])
def test_every_random_edit_moves_each_state_as_far_as_a_real_one(experiment):
    states, moves = torch.randn(3, WIDTH), []

    class Watched(Spatial):
        def generate(self, dataset, trials, max_new_tokens, is_complete):
            if (dataset.rows["split"] == "test").all():
                moves.extend(trial[0].change_for(0)(states) - states for trial in trials[1:])
            return super().generate(dataset, trials, max_new_tokens, is_complete)

    measure(Watched(0, QUIET), experiment)
    assert len(moves) >= 4
    for real, random in zip(moves[::2], moves[1::2], strict=True):
        torch.testing.assert_close(random.norm(dim=1), real.norm(dim=1), rtol=1e-3, atol=0)
        assert torch.cosine_similarity(real, random).abs().max() < 0.5
