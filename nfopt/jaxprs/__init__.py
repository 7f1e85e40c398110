"""Reading and rewriting traced functions. All that is here goes through `walk.Walker`."""
