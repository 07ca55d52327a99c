"""Whole analyses, built from the public layers and data classes. Only this part trains."""
