"""DreamerV3 (Hafner, Pasukonis, Ba and Lillicrap): networks, losses, replay, training, checkpoints and recording.

Shapes are written with T steps, B sequences, N frames, D recurrent units, S latents of C classes, and A actions.
"""
