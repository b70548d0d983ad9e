"""The web console: its static files, and the routes that only its pages use (routes.py, session.py, forms.py).

The scripts in static/ start at main.js, and need no build step. By folder:

- api/     calls to the daemon, the keys, and the list of models
- store/   what the browser keeps: conversations, settings, and export and import
- render/  nodes from data: Markdown, code, token probabilities, plots and notices
- chat/    the Chat view. A new kind of message part is an entry in store/parts.js, with a reader and a view in
           attachments.js
- views/   the other views
- vendor/  markdown-it and highlight.js, unchanged, with their licences
"""
