"""A recurrent policy in a Gymnasium environment: the standard claims, and those that are judged by its return."""
