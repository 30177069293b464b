"""Agents that spawn agents. The client runs the models, and Corral carries the messages."""
