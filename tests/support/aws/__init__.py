"""An AWS on loopback: moto behind a front that injects errors, with an sshd for each instance."""
