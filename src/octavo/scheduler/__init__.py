"""Scheduling and the paged cache's bookkeeping. No tensors."""
