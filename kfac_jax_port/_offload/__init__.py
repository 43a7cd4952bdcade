"""Training tables that stay on the host, in NumPy arrays or in files."""
