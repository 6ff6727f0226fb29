"""The agent study's report."""
