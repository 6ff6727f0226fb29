"""The agent study: where a DreamerV3 agent keeps space and time, and whether it uses them."""
