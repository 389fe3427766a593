"""Loading and exporting models, and the Llama fast path."""
