"""Experiments. Each joins a world, a subject and analyses, and yields measurements."""
