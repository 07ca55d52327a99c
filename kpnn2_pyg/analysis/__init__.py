"""Whole analyses, written with public names only. Only this part trains anything."""
