"""What Triton kernels are built from: addressing, and the online softmax."""
