"""What a user may write: schemas, loading, diagnostics and the frozen ClusterSpec."""
