"""What the machine offers and what is written to it: cores, memory, files, logs and text."""
