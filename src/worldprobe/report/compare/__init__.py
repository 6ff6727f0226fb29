"""The report that sets runs side by side."""
