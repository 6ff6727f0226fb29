"""Experiments on a DreamerV3 agent."""
