"""What the benchmarks share: models, updates and their peers, timing, and tables."""
