"""A function for each command. `cli/` turns flags into calls of these, and prints what they return."""
