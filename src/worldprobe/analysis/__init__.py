"""Probes, geometry, erasure and intervals: pure functions on arrays, with frozen results."""
