"""Local files: scanning, ignore rules, archives and snapshots."""
