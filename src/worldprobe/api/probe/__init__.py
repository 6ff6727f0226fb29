"""A run's probes, applied to new examples."""
