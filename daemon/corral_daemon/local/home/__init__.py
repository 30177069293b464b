"""The private home: what is open in it, and how a view shows that."""
