"""What is released keeps working, and nothing becomes public unnoticed."""

import re
from pathlib import Path

from tests.interface import interface

HERE = Path(__file__).parent


def test_the_interface_is_the_listed_one():
    """`python -m tests.interface` prints the list. A line that changes or goes needs a step in the changelog."""
    assert set(interface()) == set((HERE / "interface.txt").read_text().splitlines())


def test_the_manual_names_every_command_flag_call_and_member():
    manual = "\n".join(page.read_text(encoding="utf-8") for page in (HERE.parent / "docs").glob("*.md"))
    names = {re.split(r"[ .]", line)[-1] for line in interface() if "(" not in line}
    assert names - set(re.findall(r"[\w-]+", manual)) == set()
