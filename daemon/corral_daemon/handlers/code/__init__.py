"""Code mode: `exec` and `wait`, which run the model's JavaScript against the other tools."""
