"""Looking at the live world. Nothing here changes a cloud."""
