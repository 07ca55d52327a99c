"""Telling which gene a name stands for."""
