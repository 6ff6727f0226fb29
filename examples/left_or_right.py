"""Does SmolVLM hold a drawn shape's side at the word that names it, and does a swap there flip "Left" and "Right"?

python examples/left_or_right.py
"""

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoProcessor

import worldprobe as wp

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is the {shape} to the left or to the right of the {other}? Answer with one word."
OPPOSITE = {"Left": "Right", "Right": "Left"}
LAYERS = range(0, 31, 3)


def scenes(count, seed=0):
    """A circle and a square side by side, and a question about each. No picture or word alone tells the side."""
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        image, y = Image.new("RGB", (512, 512), "white"), generator.integers(150, 360)
        shapes = ["circle", "square"] if number % 2 else ["square", "circle"]
        colours = generator.permutation(["red", "green", "blue"])
        for shape, other, side, colour in zip(shapes, shapes[::-1], OPPOSITE, colours, strict=False):
            x, draw = generator.integers(80, 150) + 280 * (side == "Right"), ImageDraw.Draw(image)
            (draw.ellipse if shape == "circle" else draw.rectangle)((x - 60, y - 60, x + 60, y + 60), fill=colour)
            rows.append({"images": image, "shape": shape, "other": other, "side": side, "picture": number})
    return pd.DataFrame(rows)


def swap(vlm, table, layers, out):
    """Each question is asked of the mirrored picture, with a word's state from the picture as it was drawn."""
    texts = [QUESTION.format(**row) for row in table.to_dict("records")]
    places = {
        name: [(text.index(word), text.index(word) + len(word)) for text, word in zip(texts, table[name], strict=True)]
        for name in ("shape", "other")
    }
    places["question"] = [(0, len(text)) for text in texts]
    drawn = {"images": table["images"], "text": texts}
    mirrored = {"images": table["images"].map(ImageOps.mirror), "text": texts}
    right, wrong = " " + table["side"], " " + table["side"].map(OPPOSITE)
    spans = {name: (own, own) for name, own in places.items()}
    return wp.patch(vlm, drawn, mirrored, right, wrong, layers=layers, spans=spans, at="last", out=out)


def flips(found):
    """Of the pairs that are answered rightly both ways round, how many give the other answer under each swap."""
    answered = (found.clean > 0) & (found.corrupt < 0)
    table = found.table.assign(flips=(found.values[answered] > 0).sum(dim=0).numpy())
    return int(answered.sum()), table.pivot(index="position", columns="layer", values="flips")


def investigate(vlm, table, layers, out):
    # A verdict needs 20 test pictures, and each costs seconds, so a larger share than usual is tested.
    split = np.select([table["picture"] < 20, table["picture"] < 30], ["test", "validation"], "train")
    # The untrained twin would take as long again. With controls=True, `learned` and `beyond_inputs` are judged too.
    options = {"split": split, "sites": layers, "experiments": ["decode", "locate"], "controls": False}
    return wp.examine(vlm, table, "side", template=QUESTION, groups="picture", out=out, **options)


if __name__ == "__main__":
    # Without splitting, a picture is one tile of 64 tokens, and not 17 tiles.
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size={"longest_edge": 512})
    vlm, table = wp.load_model(MODEL, processor=processor), scenes(64)

    found = swap(vlm, table.query("picture < 16 and shape == 'circle'"), LAYERS, "runs/left-or-right-swaps")
    correct = int((found.clean > 0).sum() + (found.corrupt < 0).sum())
    print(f"It answers {correct} of {2 * len(found.clean)} questions rightly.")
    print("Flips, among the {} pairs with both answers right:\n{}".format(*flips(found)))
    print(found, flush=True)
    print(investigate(vlm, table, LAYERS, "runs/left-or-right"))
