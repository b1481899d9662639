"""Device-specific code: CPU kernels, CUDA streams and graphs."""
