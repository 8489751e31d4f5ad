"""Models in service: loading, queueing, decoding and batching. Nothing here knows of HTTP."""
