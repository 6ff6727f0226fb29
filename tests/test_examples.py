import logging
import runpy
from itertools import product, takewhile
from pathlib import Path

import pytest
import torch

import worldprobe as wp
from examples import beliefs, othello, othello_game
from examples.transformer import Transformer

WEEKDAYS = Path(__file__).parents[1] / "examples" / "weekdays.py"


@pytest.mark.usefixtures("jobs_in_this_process")
@pytest.mark.thorough
def test_the_weekday_study_is_swept_compared_and_resumed(tiny_folder, tmp_path, caplog):
    assert len(WEEKDAYS.read_text().splitlines()) <= 80
    (tmp_path / "sweep.toml").write_text(f"study = '{WEEKDAYS}'\nmodels = ['{tiny_folder}']\nseeds = [0]")
    wp.sweep(tmp_path / "sweep.toml", out=tmp_path / "sweep")
    (folder,) = {path.parent for path in tmp_path.glob("sweep/*/run.json")}
    with caplog.at_level(logging.INFO, "worldprobe"):
        results = wp.run(runpy.run_path(WEEKDAYS)["study"], tiny_folder, out=folder)
    assert "decode: kept from before" in caplog.text and "circle runs code of your own" in caplog.text
    assert set(results.measurements["condition"]) >= {"model", "untrained", "embeddings", "shuffled"}
    # Random weights tell the days apart, and hold no week.
    assert results.verdicts["day_decodable"]["verdict"] == "supported"
    assert results.verdicts["day_learned"]["verdict"] != "supported"
    assert {row["experiment"] for row in results.verdicts["ordered"]["measurements"]} == {"circle"}
    assert "The week" in results.report.read_text(encoding="utf-8")
    assert set(wp.compare({"random": folder}, out=tmp_path / "compared").table["label"]) == {"random"}


def test_the_weekday_study_tells_a_circle_from_seven_unrelated_words(tmp_path):
    study = runpy.run_path(WEEKDAYS)["study"]
    on_a_circle, noise = (
        study.dataset().truth["day"].encoded,
        torch.randn(840, 7, generator=torch.Generator().manual_seed(0)),
    )
    planted = {"supported": torch.nn.functional.pad(on_a_circle, (0, 5)), "not supported": torch.eye(7).repeat(120, 1)}
    for verdict, states in planted.items():
        assert wp.run(study, states + noise / 10, out=tmp_path / verdict).verdicts["ordered"]["verdict"] == verdict


def test_beliefs_are_the_posterior_over_hidden_states():
    """Against a sum over every path of hidden states."""
    torch.manual_seed(0)
    for process in (beliefs.mess3(), beliefs.rrxor()):
        states, (tokens, found) = process.shape[1], beliefs.sample(process, 5)
        start = torch.tensor([1 / 3] * 3 if states == 3 else [1 / 3] + [1 / 6] * 4)
        for sequence, belief in zip(tokens, found, strict=True):
            posterior = torch.zeros(states)
            for path in product(range(states), repeat=4):
                posterior[path[-1]] += start[path[0]] * process[sequence[:3], path[:-1], path[1:]].prod()
            torch.testing.assert_close(belief[2], posterior / posterior.sum())


def turned_by(board, row, column):
    """The pieces that a move there turns over, square by square."""
    turned = []
    for down, right in othello_game.DIRECTIONS:
        line = [(row + far * down, column + far * right) for far in range(1, 7)]
        run = list(takewhile(lambda square: board.get(square) == othello_game.YOURS, line))
        turned += run if board.get(line[len(run)]) == othello_game.MINE else []
    return turned if board[row, column] == othello_game.EMPTY else []


def test_othello_follows_its_rules():
    torch.manual_seed(0)
    games, squares = othello_game.random_games(12), list(product(range(6), repeat=2))
    for moves, boards, players, legal in zip(*games, strict=True):
        for step in legal[:-1].any(dim=1).nonzero()[:, 0]:
            board, move = dict(zip(squares, boards[step].flatten().tolist(), strict=True)), squares[moves[step + 1]]
            assert [bool(turned_by(board, *square)) for square in squares] == legal[step].tolist()
            board |= dict.fromkeys([move, *turned_by(board, *move)], othello_game.MINE)
            assert list(board.values()) == (boards[step + 1] * players[step + 1] * players[step]).flatten().tolist()


@pytest.mark.thorough
def test_an_untrained_othello_player_earns_nothing_for_its_board(tmp_path):
    torch.manual_seed(0)
    network = Transformer(36, othello_game.STEPS, width=16, heads=2, head_width=8, depth=1)
    results = othello.examine(network, 100, sites="blocks.0", twins=1, experiments=["decode", "edit"], out=tmp_path)
    assert results.verdicts["board_learned"]["verdict"] != "supported"
    wrong = results.measurements.query("metric == 'wrong_moves'").set_index("condition")
    assert wrong.loc["model", "high"] > wrong.loc["random", "low"]
    assert "Turning one piece over" in results.report.read_text(encoding="utf-8")
