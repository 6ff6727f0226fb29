"""Release 0.1.0 gave some facts about a verdict only in its sentence. This file reads them into today's fields."""

import re
from collections.abc import Mapping
from typing import Any

_LEFT_OUT = re.compile(r"Rows with (?:extreme targets|outlying activations) .*?\) were left out")
_RANDOM_CONTROLS = re.compile(r"\b\w+st of (\d+) random ")


def upgraded(verdict: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the record of a verdict, with the fields that an earlier release did not store."""
    if "left_out" in verdict or "comparator" not in verdict:
        return verdict
    sentence = verdict["sentence"]
    left_out = _LEFT_OUT.search(sentence)
    controls = _RANDOM_CONTROLS.search(sentence)
    fields = {"left_out": left_out and left_out[0], "random_controls": controls and int(controls[1])}
    if verdict["verdict"] == "inconclusive" and "figures" not in verdict and ", but " in sentence:
        fields["obstacle"] = sentence.rpartition(", but ")[2]
    return {**fields, **verdict}
