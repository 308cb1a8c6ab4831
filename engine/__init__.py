"""Reconciling a spec with stored state."""
