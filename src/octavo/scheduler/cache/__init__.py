"""The KV cache's bookkeeping: which sequence holds which block, and what the prefix cache can find."""
