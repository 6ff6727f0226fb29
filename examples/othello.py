"""Does a transformer that predicts legal Othello moves hold the board, play on it by the rules, and follow an edit?

python -m examples.othello_game   # Trains it.
python -m examples.othello
"""

from itertools import product

import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize

import worldprobe as wp
from examples.othello_game import EMPTY, MINE, SIDE, WEIGHTS, YOURS, evenly_among, legal_moves, played, random_games
from examples.othello_game import othello_transformer as untrained
from examples.transformer import surprise

CLASSES, EDITED_STEP, STRENGTHS = [MINE, YOURS, EMPTY], 15, (0.25, 0.5, 1, 2)


def loss(logits, truth):
    return surprise(logits, evenly_among(legal_moves(truth["board"].long())))


def transition(truth, moves):
    """Both codings of the board after these `moves`, or NaN where a move is not legal."""
    player = (truth["board"] * truth["colours"]).sum(dim=(1, 2), keepdim=True).sign()
    is_legal = legal_moves(truth["board"]).gather(1, moves[:, None])[:, :, None]
    boards = played(truth["board"], moves)
    turn = torch.where(legal_moves(-boards).any(dim=1), -1, 1)[:, None, None]  # A player who cannot move passes.
    after = {"board": boards * turn, "colours": boards * player}
    return {name: values.float().where(is_legal, torch.nan) for name, values in after.items()}


def flipped(games):
    """Each game's board with one piece turned over, and that piece's square."""
    boards = games.boards[:, EDITED_STEP].flatten(1)
    squares = ((boards != EMPTY) * torch.rand(boards.shape, generator=torch.Generator().manual_seed(0))).argmax(dim=1)
    return boards.where(torch.arange(SIDE * SIDE) != squares[:, None], -boards).view(-1, SIDE, SIDE), squares


def edit(context, log, network, games):
    """Turns a piece over along the probe's direction. Validation games choose the site and the strength."""
    scan, data, (boards, squares) = context.model.scan("board"), context.model.read(), flipped(games)
    before, wanted, at_step = (
        games.legal[:, EDITED_STEP],
        legal_moves(boards),
        torch.tensor(data.rows["step"] == EDITED_STEP),
    )
    matters = (before != wanted).any(dim=1) & wanted.any(dim=1)
    validation, test = (split[at_step] & matters for split in (data.validation, data.test))

    def push(site, strength):
        weights = scan.probe(site).weights.T.unflatten(0, (-1, len(CLASSES)))[squares].float()
        towards = normalize(weights[:, 0] - weights[:, 1]) * boards.flatten(1).gather(1, squares[:, None])
        return strength * data.states(site)[at_step].norm(dim=1, keepdim=True) * towards

    def moves(site, vectors):
        """Its likeliest moves, as many as are legal on the edited board."""
        with torch.no_grad(), wp.intervene(network, site, add=vectors, at="last"):
            logits = network(games.moves[:, : EDITED_STEP + 1])[:, -1]
        return logits.argsort(descending=True).argsort() < wanted.sum(dim=1, keepdim=True)

    def errors(site, vectors):
        return (moves(site, vectors) != wanted).sum(dim=1).float()

    site, strength = min(product(scan.sites, STRENGTHS), key=lambda way: errors(way[0], push(*way))[validation].mean())
    vectors, log = push(site, strength), log.under(site=site, strength=strength)
    random = normalize(torch.randn(vectors.shape, generator=torch.Generator().manual_seed(1))) * vectors.norm(
        dim=1, keepdim=True
    )
    jackknife = data.take(at_step).jackknife_over(test)
    for condition, added in {"unedited": 0 * vectors, "random": random, "model": vectors}.items():
        log.add("wrong_moves", jackknife.mean(errors(site, added)[test]), "board", condition=condition)
    shown = {"Before": (games.boards[:, EDITED_STEP], before), "Edited, by the rules": (boards, wanted)}
    shown["Edited, by the network"] = boards, moves(site, vectors)
    grids = {
        f"{number + 1}. {title}": ((board[game] - 1) % 3).masked_fill(marked[game].view(SIDE, SIDE), 3)
        for number, game in enumerate(test.nonzero()[:3, 0])
        for title, (board, marked) in shown.items()
    }
    log.plot_grids("Turning one piece over", grids, ["mine", "yours", "empty", "a move"], "The first three test games.")


def examine(network, count, **options):
    games = random_games(count)
    games = type(games)(*(part[games.legal[:, EDITED_STEP].any(dim=1)] for part in games))
    colours = games.boards * games.next_player[:, :, None, None]
    truth = {
        name: wp.Target(values, per_step=True, classes=CLASSES)
        for name, values in [("board", games.boards), ("colours", colours)]
    }
    further = {"edit": lambda context, log: edit(context, log, network, games)}
    options |= {"loss": loss, "transition": transition, "further": further}
    return wp.examine(network, games.moves, truth, mask=games.legal.any(dim=2), **options)


if __name__ == "__main__":
    torch.manual_seed(1)
    network, games = untrained(), random_games(2_000)
    network.load_state_dict(load_file(WEIGHTS))
    is_legal = games.legal.gather(2, network(games.moves).argmax(dim=2, keepdim=True))[games.legal.any(dim=2)]
    print(f"Its likeliest move is legal {is_legal.float().mean():.2%} of the time.")
    results = examine(network, 1_000, sites="blocks.?", twins=1, out="runs/othello")
    print(results, results.measurements.query("experiment == 'edit'").dropna(axis=1).to_string(), sep="\n")
