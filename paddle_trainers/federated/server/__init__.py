"""The server: the exchanges of a round, and their arithmetic."""
