"""A client: its data, and its answer to each request."""
