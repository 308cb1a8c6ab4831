"""The provisioner that runs Pulumi."""
