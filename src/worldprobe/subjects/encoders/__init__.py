"""Text encoders and vision models, in which every position sees all the others."""
