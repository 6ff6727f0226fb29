"""The agent's networks, under the names and layouts of the official implementation."""
