"""Does the network move as its world does? The claims `persistent`, `coherent` and `lawful`."""
