"""How a buffer is kept: whole or by `rows`, exact or in a `sketch`. Knows no particular rule."""
