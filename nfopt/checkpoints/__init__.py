"""Checkpoints on Orbax. `manager` is what users call, and `manifest` defines the format."""
