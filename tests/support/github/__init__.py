"""A GitHub for tests: a repository, its REST API on loopback, and a runner that executes action.yml."""
