"""The back end for NVIDIA GPUs: Triton kernels, FlashInfer, and PyTorch wherever neither can serve."""
