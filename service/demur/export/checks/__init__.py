"""Catch wrong class names or preprocessing before anything is fitted."""
