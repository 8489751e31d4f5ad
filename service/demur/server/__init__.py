"""The HTTP service: a supervisor process, and workers that each run the FastAPI app."""
