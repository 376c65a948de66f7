"""What `convert` adds to an attention layer. Each file needs its method's packages."""
