"""Gets the model that the user named onto this machine, as a GGUF file.

Start at resolve.py. It downloads from the Hugging Face hub (hub.py) the files that repo_files.py chooses, and converts
a checkpoint once (conversion_cache.py, by the keys of checkpoint_keys.py). hub_cache.py knows what earlier downloads
left. weights_digest.py tells whether two machines have the same weights.
preview.py gives only the header of a model's file, and remote_headers.py reads one from the hub.
"""
