"""The back end for NVIDIA cards: Triton kernels, FlashInfer, and PyTorch wherever neither can serve."""
