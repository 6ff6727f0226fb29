"""The built-in world, and its parts."""

from worldprobe.papers.spatial.inputs.relation_files import load_world

SPACE = load_world()
ANTONYMS = SPACE.antonyms
OBJECTS, PAPER_OBJECTS = SPACE.objects, SPACE.paper_objects
SHAPES, UNRELATED_TEXTS = SPACE.phrasing.shapes, SPACE.phrasing.unrelated
state = SPACE.phrasing.state
