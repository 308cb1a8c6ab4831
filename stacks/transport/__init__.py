"""SSH connections, through Fabric or OpenSSH."""
