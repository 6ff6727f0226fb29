"""Which heads of GPT-2 find the indirect object?

python examples/indirect_object.py
"""

from itertools import product
from pathlib import Path

import worldprobe as wp

MODEL = "openai-community/gpt2"
NAMES = ["Mary", "John", "Tom", "Anna", "Paul", "Sarah", "Alice", "David"]
STORIES = [
    "When {first} and {second} went to the store, {giver} gave a drink to",
    "After {first} and {second} got to the park, {giver} handed a ball to",
]


def pairs(names):
    """Clean prompts, corrupt ones in which the other person gives, and the right and the wrong answer to the clean."""
    rows = []
    for story, (first, second) in product(STORIES, zip(names[::2], names[1::2], strict=True)):
        # Each person receives once, so that naming the first or the second person does not solve the task.
        for receiver, giver in [(first, second), (second, first)]:
            clean, corrupt = (story.format(first=first, second=second, giver=name) for name in (giver, receiver))
            rows.append((clean, corrupt, f" {receiver}", f" {giver}"))
    return list(zip(*rows, strict=True))


def investigate(lm, names, out):
    clean, corrupt, answers, wrong = pairs(names)

    # Where is it known who gave? First at the giver's name, and from some layer on at the last token.
    print(wp.patch(lm, clean, corrupt, answers, wrong, out=out / "layers"), end="\n\n")

    # Which heads carry it there? Blocks count from 1 here, so TransformerLens's head 9.9 is "10.head.9".
    heads = wp.patch(lm, clean, corrupt, answers, wrong, over="heads", out=out / "heads")
    print(heads, end="\n\n")

    # Does the model need the strongest? Silence it, and ask again.
    strongest = heads.table.loc[heads.table["effect"].idxmax(), "site"]
    with wp.intervene(lm, strongest, scale=0):
        silenced = wp.score(lm, clean, answers) - wp.score(lm, clean, wrong)
    print(f"Without {strongest}, the logit difference goes from {heads.clean.mean():.2f} to {silenced.mean():.2f}.")
    return heads


if __name__ == "__main__":
    investigate(wp.load_model(MODEL), NAMES, Path("runs/indirect-object"))
