"""Allocations on a Slurm cluster."""
