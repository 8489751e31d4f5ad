"""The stored form of a model. Only this package knows its files and keys."""
