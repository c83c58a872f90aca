"""Which requests the server takes: keys, hosts, and limits on the queue and its memory."""
