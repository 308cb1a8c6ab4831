"""A stand-in for Pulumi's AWS and Google plugins, which wraps the real Terraform providers as those do."""

import gc

gc.set_threshold(200_000)  # or it keeps searching modules that all stay
