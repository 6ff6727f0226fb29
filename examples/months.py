"""Do the months lie on a circle in a language model?"""

from calendar import month_name
from itertools import product

import worldprobe as wp

people = ["I", "We", "They", "You", "She", "He", "My sister", "The doctor", "Our teacher", "A friend"]
deeds = ["left", "arrived", "called", "wrote", "paid", "voted", "moved", "worked", "rested", "spoke"]
rows = [(f"{person} {deed} in", month) for person, deed, month in product(people, deeds, range(1, 13))]
texts = [f"{opening} {month_name[month]}" for opening, month in rows]
truth = {"month": wp.Target([month for _, month in rows], period=12)}

# The twelve sentences of an opening stay in one split.
results = wp.examine("HuggingFaceTB/SmolLM2-135M-Instruct", texts, truth, groups=[opening for opening, _ in rows])
print(results)
results.plot("shape-month").savefig(results.path / "months.pdf")
