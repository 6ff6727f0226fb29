"""The experiments on what a language model holds of relations and scenes."""
