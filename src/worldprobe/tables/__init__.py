"""The table study: the method of Gurnee and Tegmark on a user's own table, with controls and verdicts."""
