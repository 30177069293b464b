"""The socket, its connections and their sessions."""
