"""How a buffer is kept: whole or by rows; in float32, bfloat16, int8 or a sketch. No rule."""
