"""How well things train. `trained.py` prints it."""
