"""Turning values and events into text and JSON."""
