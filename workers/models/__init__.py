"""From a GGUF file to a forward pass.

spec.py reads and checks what a file says of its model, by the table in architectures.py. transformer.py is the forward
pass, and layers.py is one layer of it: start there. tensors.py and weights.py load the weights. The rope modules
decide the RoPE settings, and description.py is what `treadle inspect` prints.
"""
