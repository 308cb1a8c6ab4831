"""AWS: EC2 and S3. `catalog.py` and what it imports work offline; the rest needs the `aws` extra."""
