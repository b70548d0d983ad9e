"""Images in a prompt: the vision tower and projector of an `mmproj` file, and where their output enters a model.

Start at tower.py, which encodes an image in pieces. spec.py reads the file into the parts that blocks.py declares, by
the table in families.py. attach.py fits a language model to the tower, and inputs.py gives it a step's image rows.
"""
