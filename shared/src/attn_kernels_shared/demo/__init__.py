"""A small language model, its training loop and its command line, for any kind of attention."""
