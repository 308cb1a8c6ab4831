"""A real Kubernetes for the tests: its programs and images, the cluster, and a namespace in it."""
