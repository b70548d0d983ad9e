"""The HTTP server, and what every route shares: keys, CORS, bodies, errors and streams. It knows no route itself.

Start at `HttpServer` in app.py, which lists the middleware in the order that a request meets it.
"""
