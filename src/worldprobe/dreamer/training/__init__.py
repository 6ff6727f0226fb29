"""Training an agent: its losses, replay and optimiser, and a run that can stop and resume."""
