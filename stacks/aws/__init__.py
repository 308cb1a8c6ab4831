"""EC2. `cloud.py` and what it imports are the light half; the rest needs the `aws` extra."""
