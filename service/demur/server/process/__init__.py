"""The supervisor, its workers, and their sockets."""
