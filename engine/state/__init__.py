"""What muster remembers about each cluster, and where."""
