"""Random ops. Each call draws a key on the host, and the kernel makes its numbers from that."""
