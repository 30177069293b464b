"""The program that runs scripts. It can read this folder, and imports nothing of Corral's."""
