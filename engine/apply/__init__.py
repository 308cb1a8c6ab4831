"""Carrying out a plan, and looking at what it left running."""
