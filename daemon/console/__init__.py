"""The web console: its static files (static/), and the routes that only its pages use (routes.py, forms.py)."""
