"""A stand-in for Pulumi's AWS and Google plugins, which wraps the real Terraform providers as those do."""
