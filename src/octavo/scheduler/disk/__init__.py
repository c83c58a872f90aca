"""The prefix cache on disk. It saves what the cache in memory holds, and puts that back before a sequence starts."""
