"""Commands and their descendants, from launch to teardown."""
