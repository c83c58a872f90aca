"""vLLM's old spellings. The public classes and the command line call these modules, and the core never does."""
