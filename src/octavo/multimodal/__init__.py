"""From the images that users send to patches and prompt tokens."""
