"""The absorbed form: all heads attend to chosen rows of one latent, which kernels gather."""
