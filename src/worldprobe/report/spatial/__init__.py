"""The report on the spatial study, a file for each group of sections."""
