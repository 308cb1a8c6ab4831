"""GCP: VMs, TPUs and buckets. `catalog.py` and what it imports work offline; the rest needs the `gcp` extra."""
