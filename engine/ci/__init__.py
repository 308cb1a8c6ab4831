"""The GitHub Action. It runs the `muster` command, and carries a plan from its review to its merge."""
