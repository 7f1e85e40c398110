"""The conventions of the optimizer module of DeepMind's NFNets, and other libraries' states."""
