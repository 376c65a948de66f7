from qksparse_kernels._shared.pytest_hooks import *  # noqa: F403
