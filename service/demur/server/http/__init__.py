"""The ASGI app: middleware, routes, and the forms that requests and replies take."""
