"""`examine` and its parts: the calls that serve any network, and the results that they return."""

# Here, since the command line shows it without loading PyTorch.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
