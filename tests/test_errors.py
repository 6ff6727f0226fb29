"""A message names each option as its reader would write it."""

import pytest

import worldprobe as wp
from worldprobe.errors import on_command_line

CASES = {
    "Choose another folder with --out.": "Choose another folder with `out`.",
    "Use --dtype=bfloat16, --device-map=auto or --no-controls.": (
        "Use dtype='bfloat16', device_map='auto' or controls=False."
    ),
    "Give --replay-gib=0.25 or more.": "Give replay_gib=0.25 or more.",
    "The user's table has '--out' and 'a --b'. Give --split='is test'.": (
        "The user's table has '--out' and 'a --b'. Give split='is test'."
    ),
    "There is no folder /data/a--b, or a--b.": "There is no folder /data/a--b, or a--b.",
    "Run: dask worker HOST --nthreads 1": "Run: dask worker HOST --nthreads 1",
}


@pytest.mark.parametrize(("written", "in_python"), CASES.items())
def test_python_callers_get_keywords_and_the_command_line_flags(written, in_python):
    assert str(wp.InputError(written)) == in_python
    token = on_command_line.set(True)
    try:
        assert str(wp.InputError(written)) == written
    finally:
        on_command_line.reset(token)
