"""A Google Cloud project on loopback, held to Google's own discovery documents."""
