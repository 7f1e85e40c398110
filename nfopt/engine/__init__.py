"""The engine: runs a plan on arrays, and knows the layout of the states. No particular rule."""
