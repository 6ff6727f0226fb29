"""Any PyTorch module as a subject, read and changed through hooks."""
