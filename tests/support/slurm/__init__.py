"""A real Slurm cluster, in namespaces."""
