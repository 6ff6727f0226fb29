"""The report on the table study."""
