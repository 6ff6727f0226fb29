"""One call for each command: run a study, write its report, return its results."""

# Here, since the command line shows it without loading PyTorch.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
