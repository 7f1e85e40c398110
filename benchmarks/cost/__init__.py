"""What a step costs when it is compiled for a GPU. `compiled.py` prints it."""
