"""The experiments on a DreamerV3 agent, and the evidence that they give for each claim."""
