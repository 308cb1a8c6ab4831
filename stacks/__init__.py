"""The clouds: their protocols, the Pulumi driver, prices, SSH transports, and one folder for each cloud."""
