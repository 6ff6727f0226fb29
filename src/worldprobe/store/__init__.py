"""What is on disk: activations, measurements, and the record of a run."""
