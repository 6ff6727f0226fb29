"""Networks from other people's libraries, at default settings. Each is given a target that it is known to hold.

python -m benchmarks.outside [policy sentences graph]
"""

import sys
import tempfile

import torch
from torch import nn
from torch.nn.functional import mse_loss

import worldprobe as wp


class Unrolled(nn.Module):
    """The loop around a policy's step."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observations):
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        zeros = torch.zeros(1, len(observations), self.policy.lstm_actor.hidden_size)
        states, actions, values = RNNStates((zeros, zeros), (zeros, zeros)), [], []
        for step, observation in enumerate(observations.unbind(1)):
            starts = torch.full((len(observation),), float(step == 0))
            action, value, _, states = self.policy(observation, states, starts)
            actions.append(action)
            values.append(value[:, 0])
        return torch.stack(actions, dim=1), torch.stack(values, dim=1)


def trained(network, draw, loss, updates):
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(updates):
        inputs, truth = draw(64)
        optimiser.zero_grad()
        loss(network(*inputs), truth).mean().backward()
        optimiser.step()
    return network


def policy():
    """sb3-contrib's recurrent policy, which samples its actions. Its critic learns to give a position between walls."""
    from gymnasium.spaces import Box, Discrete
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    def draw(count):
        moves, position, path = torch.randn(count, 12, 1), torch.zeros(count), []
        for move in moves[..., 0].T:
            path.append(position := (position + move).clamp(-1, 1))
        return (moves,), {"position": torch.stack(path, dim=1)}

    def loss(outputs, truth):
        return mse_loss(outputs[1], truth["position"], reduction="none")

    built = RecurrentActorCriticPolicy(Box(-9, 9, (1,)), Discrete(2), lambda _: 0, lstm_hidden_size=32)
    network = trained(Unrolled(built), draw, loss, 300)
    inputs, truth = draw(600)
    return network, inputs, {"position": wp.Target(truth["position"], per_step=True)}, loss


def sentences():
    """A sentence-transformers model, and the year in a sentence."""
    from sentence_transformers import SentenceTransformer

    years = torch.randperm(500)[:400] + 1500
    texts = [f"{['It was built in', 'She wrote about the events of'][year % 2]} {year}." for year in years.tolist()]
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), texts, {"year": years}, None


def graph():
    """torch_geometric's GCN on a ring of nodes. It learns to give at each node how its neighbours' signals spread."""
    from torch_geometric.nn import GCN

    nodes = torch.arange(10)
    edges = torch.cat([torch.stack([nodes, nodes.roll(shift)]) for shift in (1, -1)], dim=1)

    def draw(count):
        signals = torch.randn(count, 10, 2)
        return (signals, edges), {"spread": sum(signals.roll(shift, 1) for shift in (-1, 0, 1)).norm(dim=2)}

    def loss(outputs, truth):
        return mse_loss(outputs[..., 0], truth["spread"], reduction="none")

    network = trained(GCN(2, 32, num_layers=2, out_channels=1), draw, loss, 300)
    inputs, truth = draw(600)
    return network, inputs, {"spread": wp.Target(truth["spread"], per_step=True)}, loss


def main(*names):
    for build in (policy, sentences, graph):
        if not names or build.__name__ in names:
            torch.manual_seed(0)
            network, inputs, truth, loss = build()
            wp.examine(network, inputs, truth, loss=loss, dry_run=True)
            with tempfile.TemporaryDirectory() as out:
                for claim, verdict in wp.examine(network, inputs, truth, loss=loss, out=out).verdicts.items():
                    print(f"  {claim}: {verdict['verdict']}. {verdict['sentence']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
