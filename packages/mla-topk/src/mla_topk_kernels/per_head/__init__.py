"""Top-k attention on ordinary heads, each with keys and values of its own or of its group."""
