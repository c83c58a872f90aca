"""What is decided before the weights are read: the model's implementation, and the memory for it and its cache."""
