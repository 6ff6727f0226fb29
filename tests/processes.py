"""For tests that start the command line in another process."""

import signal


def heed_ctrl_c():
    """A shell's background jobs inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
