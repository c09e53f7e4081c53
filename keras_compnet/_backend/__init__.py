"""Every workaround for a backend."""
