"""Do the days of the week lie on a circle in a language model?

worldprobe run examples/weekdays.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from itertools import product

import worldprobe as wp
from worldprobe.analysis import Jackknife, cosine, principal_components

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PEOPLE = ["I", "We", "They", "You", "She", "He", "My sister", "The doctor", "Our teacher", "A friend"]
DEEDS = ["left", "arrived", "called", "wrote", "paid", "voted", "moved", "worked", "rested", "spoke", "won", "ran"]

rows = list(product([f"{person} {deed} on" for person, deed in product(PEOPLE, DEEDS)], range(7)))
sentences = wp.Dataset(
    [f"{opening} {DAYS[day]}" for opening, day in rows],
    truth={"day": wp.Target([day for _, day in rows], period=7)},
    groups=[opening for opening, _ in rows],  # An opening's seven sentences stay in one split.
)


def weeks(condition, site, split):
    """The states (openings, 7, d), each less the mean of its week."""
    states = condition.read().where(split=split).states(site).unflatten(0, (-1, 7))
    return states - states.mean(dim=1, keepdim=True)


def closeness(week):
    """For each opening, how much more alike the next day is than the day three ahead."""
    return (cosine(week, week.roll(1, dims=1)) - cosine(week, week.roll(3, dims=1))).mean(dim=1)


def circle(context, log):
    """A probe can put seven distinct words in any order, so the order has to show in the states themselves."""
    found = {}
    for condition in context.conditions:
        if condition.name == "shuffled":  # It has the model's states, and this experiment uses no labels.
            continue
        scan = condition.scan("day")
        best = scan.choose(lambda site, _, one=condition: closeness(weeks(one, site, "validation")).mean())
        for site in scan.sites:
            values = closeness(weeks(condition, site, "test"))
            score = Jackknife.over(range(len(values))).mean(values)
            found[condition.name, site] = log.add("closeness", score, condition=condition.name, site=site)
        found[condition.name] = best, found[condition.name, best]
        here, points = log.under(condition=condition.name), weeks(condition, best, "test").flatten(0, 1)
        here.show_by_site("the order of the days", "closeness", best, chance=0)
        plane, _ = principal_components(points, 2)
        here.under(site=best).plot("The week", plane / plane.std(), DAYS * (len(points) // 7))
    return found


def is_ordered(context):
    found = context.outcome
    site, score = found["model"]
    rivals = {"no order": 0} | ({"the untrained network": found["untrained"][1]} if "untrained" in found else {})
    contrasts = [wp.Contrast(name, score, rival, smallest=0.05) for name, rival in rivals.items()]
    return wp.Evidence(contrasts, f"At layer {site}, neighbouring days lead by a cosine of {score.value:.2f}", site)


ordered = wp.Claim("Neighbouring days lie closer together.", is_ordered, "circle")
study = wp.Study(
    "weekdays",
    sentences,
    question="Do the days of the week lie on a circle?",
    experiments={"decode": wp.decode, "circle": circle},
    claims=wp.standard_claims("day") | {"ordered": ordered},
    clusters="openings",
)
