"""Every command's decisions, one module for each group of commands. The `muster` package exports the public ones."""
