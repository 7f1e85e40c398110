"""The classes that users hold: thin shells around a plan and the engine."""
