"""What is registered, what the model sees, what may run, and what came back."""
