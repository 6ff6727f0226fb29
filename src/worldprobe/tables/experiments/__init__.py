"""What a table run measures beyond the standard experiments."""
