"""The experiments that change a model's states, and ask whether its answers follow."""
