"""Keeps out of a conversation the images that would fail its every later request.

structure   whether a file is whole, and its size, without decoding it
fitting     a result's images, each passed on, scaled down or left out
scale       the program that scales one, in a sandbox
"""
