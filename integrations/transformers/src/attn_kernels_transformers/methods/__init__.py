"""What `convert` adds to a Llama-shaped attention layer. Each file needs its method's packages."""
