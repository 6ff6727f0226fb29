"""What is on disk: activations, measurements, and the folder that holds them."""
