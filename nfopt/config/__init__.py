"""Configs: `files` parses them, `recipe` reads what they spell, and `read` builds the optimizer."""
