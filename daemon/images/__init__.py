"""From the image files in a request to a prompt's tokens and spans of pixels. It all blocks, off the event loop.

Start at prompt_images.py. decoding.py reads files through Pillow, and layouts.py says how each family of models wants
an image resized, cut into tiles and marked up. workers/models/vision/ takes the spans from there.
"""
