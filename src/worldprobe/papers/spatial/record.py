"""What a run's record says of its world. The report has no other way to know it."""

from typing import Any

from worldprobe.papers.spatial.inputs.relation_files import load_world
from worldprobe.papers.spatial.inputs.relations import World

_SHOWN = ("cup", "book")


def world_record(world: World) -> dict[str, Any]:
    phrasing = world.phrasing
    relation = world.relations[0]
    first, second = _SHOWN if {*_SHOWN} <= {*world.objects} else world.objects[:2]
    papers = load_world()
    shapes = {name: phrasing.state((first, second), relation.phrase, one) for name, one in phrasing.shapes.items()}
    return {
        "topic": world.topic,
        # The paper's relations and sentences, with whatever objects.
        "is_papers": (world.relations, world.phrasing) == (papers.relations, papers.phrasing),
        "examples": len(world.examples),
        "statement": phrasing.state((first, second), relation.phrase),
        "question": phrasing.until("phrase", (second, first), template=phrasing.question).rstrip(),
        "converse": phrasing.state((second, first), world.opposite(relation).phrase),
        "swapped": phrasing.state((second, first), relation.phrase),
        "shapes": shapes,
        "composite": next((composite.phrase for composite in world.composites()), ""),
        "diagonals": world.diagonals,
        "diagonal_parts": world.diagonal_parts,
    }


def phrases_record(world: World) -> dict[str, dict[str, str]]:
    """For each wording, each relation's phrase."""
    wordings = {"space": world.relations} | ({"antonyms": world.antonyms.relations} if world.antonyms else {})
    return {name: {one.name: one.phrase for one in each} for name, each in (wordings | world.wordings).items()}
