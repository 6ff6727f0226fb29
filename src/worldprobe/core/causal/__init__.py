"""The causal test: an edit is chosen on validation examples, and is then set against matched random edits."""
