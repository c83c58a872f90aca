"""The back end over Octavo's C++ kernels."""
