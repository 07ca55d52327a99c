"""Every reader and writer. In each room, `formats.py` has the table of its file formats."""
