"""One call for each command: run a study, write its report, return its results."""
