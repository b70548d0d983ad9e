"""LoRA adapters, from their files to a worker's memory.

Start at packing.py. The daemon calls it once for each adapter: it reads a GGUF file (gguf_adapter.py) or a PEFT folder
(peft_adapter.py), fits it to the model, and gives the bytes that the kernels read. On a worker, residency.py decides
which adapters the pool holds, and admission.py keeps a request waiting until its own are there.
"""
