"""From a GGUF file to a forward pass.

spec.py turns a file's header into a `LayerSpec` for each layer, by the table in architectures.py and the code in
families/. A layer is a list of blocks, which are in blocks/. transformer.py loads them onto their devices and runs
them: start there. tensors.py and weights.py find and read the weights. The rope modules decide the RoPE settings, and
description.py is what `treadle inspect` prints. encoder.py stands in for transformer.py where the model is an encoder.
"""
