"""The muster command: arguments, prompts and exit codes."""
