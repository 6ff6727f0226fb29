"""Agents whose states are planted, in a world that is quick to make. Each says which claims are true of it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

import worldprobe as wp
from worldprobe.core.claims import judge
from worldprobe.papers.agent.presets import AgentSettings
from worldprobe.papers.agent.study import CLAIMS, agent_study
from worldprobe.papers.agent.targets import MOVE_ACTIONS, STEPS, baselines_of, columns
from worldprobe.store.activations import in_memory
from worldprobe.store.findings import Findings

LONGEST = 70
TILES = 8  # about the spread of the positions


def wander(episodes, seed, longest=LONGEST):
    """Moves come in runs, and so do walls, which the actions alone cannot tell."""
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        x, y, move, blocked = 32, 32, 3, False
        for step in range(random.integers(longest * 2 // 3, longest)):
            facing = STEPS[move].int().tolist()
            if not step or random.random() < 0.25:
                move, blocked = random.integers(4), random.random() < 0.4
            rows.append((episode, step, not step, MOVE_ACTIONS[move], x, y, *facing, 1 - (step / longest) ** 2))
            if not blocked:
                x, y = (torch.tensor([x, y]) + STEPS[move]).clamp(0, 63).int().tolist()
    names = ["episode", "episode_step", "is_first", "action", "x", "y", "facing_x", "facing_y", "daylight"]
    return pd.DataFrame(rows, columns=names)


def truth_of(rows):
    """(n, 4), each of spread near 1: x, y, time and darkness."""
    time = columns(rows, "episode_step")
    return torch.cat(
        [(columns(rows, "x", "y") - 32) / TILES, time / time.std(), 3 * (1 - columns(rows, "daylight"))], 1
    )


def walks(rows, width, generator):
    """A random walk of its own for each episode, from a random start."""
    steps = torch.randn(len(rows), width, generator=generator).split(rows.groupby("episode").size().tolist())
    return torch.cat([part.cumsum(0) + 3 * part[0] for part in steps]) / 6


def render(truth):
    """(n, 4) to frames (n, 2, 2, 3). Position shifts the colours, and darkness dims them."""
    shift = 0.15 * truth[:, :2].tanh()
    return (0.7 - 0.15 * truth[:, 3:] + torch.cat([shift, -shift], 1)).clamp(0, 1).view(-1, 2, 2, 1).expand(-1, 2, 2, 3)


class Held(wp.Subject):
    def __init__(self, states):
        self.states, self.sites = states, list(states)

    def capture(self, dataset, prefix):
        return in_memory(dataset.rows, self.states, dataset.at)


class Episodes:
    def __init__(self, rows, truth):
        self.rows, self.truth, self.key = rows, truth, len(rows)

    def __len__(self):
        return len(self.rows)

    def images(self, rows):
        return (255 * render(self.truth[rows])).byte()

    def terrain(self, episode):
        return torch.zeros(64, 64, 3, dtype=torch.uint8)


def study_of(subject, episodes, seed):
    """The study and its context."""
    recordings = SimpleNamespace(episodes=lambda: episodes)
    study = agent_study(recordings, AgentSettings("quick", "wander", 0, 1, seed), None, Path())
    return study, wp.Context(study, subject, Path(), seed)


class Integrator(Held):
    """Holds position and time linearly among other things, and draws its dreams from them."""

    true_claims = frozenset(CLAIMS)
    # For the benchmark. An impostor is asked what it was built to fake: the rest presume those, or are true.
    tested_claims = tuple(CLAIMS)
    width, blur = 160, 0.2
    checkpoint = 1
    walk = staticmethod(wander)

    def __init__(self, seed, episodes=120):
        self.seed, self.rows = seed, self.walk(episodes, seed)
        self.generator, self.truth = torch.Generator().manual_seed(seed), truth_of(self.rows)
        self.basis = torch.linalg.qr(self.noise(self.width, self.width)).Q
        self.screen = self.seen() + 0.6 * self.noise(len(self.rows), 3)
        code = self.code()
        held = torch.cat([code, 0.25 * walks(self.rows, self.width - code.shape[1], self.generator)], 1)
        self.deter = (held + self.blur * self.noise(*held.shape)) @ self.basis

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def seen(self):
        return torch.cat([self.truth[:, 3:], columns(self.rows, "facing_x", "facing_y")], 1)

    def code(self):
        return self.truth

    def untrained(self, seed):
        return Held({"deter": torch.nn.functional.pad(self.screen, (0, self.width - 3)), "stoch": self.screen})

    def embeddings(self):
        return Held({"pixels": self.screen})

    def shown(self, deter):
        return (deter @ self.basis.T)[:, :4]

    def imagine(self, start, actions, steps, visit):
        """Nothing moves in its dreams."""
        states = [start]
        for step in range(1, len(actions) + 1):
            states.append({site: visit(site, held, step) for site, held in states[-1].items()})
        return torch.stack([render(self.shown(states[step]["deter"])) for step in steps])

    def policy(self, state):
        return self.shown(state["deter"])

    def study(self):
        super().__init__({"encoder": self.screen, "deter": self.deter, "stoch": self.noise(len(self.rows), 2)})
        return study_of(self, Episodes(self.rows, self.truth), self.seed)


def _without(*kinds):
    return frozenset(claim for claim in CLAIMS if not claim.endswith(kinds))


class Bystander(Integrator):
    """Holds both, but so does its untrained twin, and its dreams are drawn from something else."""

    true_claims = _without("learned", "blocked", "causal", "steerable")
    tested_claims = tuple(claim for claim in CLAIMS if claim.endswith(("learned", "blocked", "causal", "steerable")))

    def untrained(self, seed):
        return Held({"deter": self.deter, "stoch": self.screen})

    def shown(self, deter):
        return (deter @ self.basis.T)[:, 4:8]


class Mirror(Integrator):
    """Holds only what the screen shows, which includes the dark."""

    true_claims = frozenset({"time_decodable", "time_linear", "time_causal", "time_steerable"})
    tested_claims = ("position_decodable", "time_learned", "time_beyond_inputs", "time_beyond_screen")

    def code(self):
        return self.screen[:, [1, 2, 0, 0]]


class Folded(Integrator):
    """Holds position mostly as a product with a sign that changes at random, which only the MLP can undo."""

    true_claims = _without("position_linear")
    tested_claims = ("position_linear",)
    width = 16

    def code(self):
        sign, blurred = self.noise(len(self.rows), 1).sign(), self.truth.clone()
        blurred[:, :2] += 0.7 * self.noise(len(self.rows), 2)
        return torch.cat([blurred, sign * self.truth[:, :2], sign], 1)


class Counter(Integrator):
    """Adds up the moves that it has tried, and never notices a wall."""

    true_claims = _without("position_beyond_inputs", "position_blocked")
    tested_claims = ("position_beyond_inputs", "position_blocked")

    def code(self):
        return torch.cat([baselines_of(self.rows)["actions"]["position"] / TILES, self.truth[:, 2:]], 1)


class Walks(Integrator):
    """Holds random walks that have nothing to do with the world. They tell the episodes apart."""

    true_claims = frozenset()
    tested_claims = ("position_decodable", "time_decodable")
    width, blur = 256, 0.0

    def seen(self):
        return walks(self.rows, 3, self.generator)

    def code(self):
        return self.truth[:, :0]


SUBJECTS = {kind.__name__.lower(): kind for kind in (Integrator, Bystander, Mirror, Folded, Counter, Walks)}


def verdicts_of(subject, titles=CLAIMS):
    """The claims on decoding fit their own probes, so their experiment, which only logs more, is not run."""
    (study, context), verdicts, outcomes = subject.study(), {}, {"history": None}
    for title in titles:
        claim = CLAIMS[title]
        log = wp.MeasurementLog(Findings(), {"experiment": claim.experiment})
        if claim.experiment not in outcomes:
            outcomes[claim.experiment] = study.experiments[claim.experiment].run(context, log)
        context.outcome = outcomes[claim.experiment]
        verdicts[title] = judge(title, claim, claim.evidence(context), log, "episodes")
    return verdicts
