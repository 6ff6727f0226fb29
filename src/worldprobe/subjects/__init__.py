"""Whatever can be read and edited: arrays, language models and DreamerV3 agents."""
