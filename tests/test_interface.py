"""What is released keeps working, and nothing becomes public unnoticed."""

import re
from pathlib import Path

from tests.interface import interface, words_in_code

HERE = Path(__file__).parent


def test_the_interface_is_the_listed_one():
    """`python -m tests.interface` prints the list. A line that changes or goes needs a step in the changelog."""
    assert set(interface()) == set((HERE / "interface.txt").read_text().splitlines())


def test_the_manual_shows_every_command_flag_and_call():
    """A member is listed only if the manual shows it, so those need no check here."""
    names = {
        re.split(r"[ .]", line)[-1] for line in interface() if re.fullmatch(r"worldprobe .*|(analysis\.)?\w+", line)
    }
    assert names - set().union(*words_in_code()) == set()
