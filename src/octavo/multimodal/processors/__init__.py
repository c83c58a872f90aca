"""How each model family cuts an image into patches, and which tokens represent it in a prompt."""
