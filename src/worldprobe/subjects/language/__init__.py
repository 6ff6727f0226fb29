"""Hugging Face causal language models: loading, capture, edits and generation."""
