"""An edge table as integer codes, with its labels, signs and topology."""
