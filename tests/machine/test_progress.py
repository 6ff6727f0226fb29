import pytest

from worldprobe.machine.progress import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_shows_on_a_terminal_only(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with progress("Reading [/model]", total=4, done=1) as advance:
        advance(2)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("Reading [/model]" in err and "75%" in err) if terminal else err == ""
