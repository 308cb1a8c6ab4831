"""Nodes that are pods in one namespace."""
