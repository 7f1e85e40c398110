"""Working with optax, which is imported only when it is used."""
