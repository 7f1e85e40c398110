"""Forms that exist for one compiler's sake, each beside the plain form that it must equal."""
