"""Results as pages, tables and other tools' files."""
