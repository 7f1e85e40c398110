"""How long things take. `timed.py` and `on_device.py` print it."""
