"""Configs: `files` parses them, `read` builds an optimizer from one, `write` does the reverse."""
