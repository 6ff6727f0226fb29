"""What any work runs on: devices, memory, workers and progress bars."""
