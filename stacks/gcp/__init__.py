"""Compute Engine and TPU VMs. `cloud.py` and what it imports are the light half; the rest needs the `gcp` extra."""
