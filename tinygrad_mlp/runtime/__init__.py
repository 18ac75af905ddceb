"""Binds buffers to a program and runs it."""
