"""The train step. `step` is what users call; `body` and `gradients` are what it compiles."""
