"""Models that embed a text or score a pair: the encoders, and what follows the last layer."""
