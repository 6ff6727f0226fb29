"""The studies of published papers. Each has its own inputs, experiments, figures and call."""
