"""Matrix multiplication on the tensor cores, for dense layers and for a mixture of experts.

Start at multiply.py, which launches matmul.cu. experts.py and experts.cu add the routing around it.
"""
