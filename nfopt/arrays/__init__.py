"""Pytrees, dtypes, placement and tracing: what every other part needs, and no optimization."""
