"""From files to rows, and the cache of tokenised rows."""
