"""`foveate bench`."""
