"""What several packages' references are built from, in plain PyTorch."""
