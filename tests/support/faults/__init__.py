"""Kills, cuts and other faults that the trials inject."""
