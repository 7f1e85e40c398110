"""The `nfopt` command."""
