"""The maths for one array: a file for each family, their registry, and optax's as rules."""
