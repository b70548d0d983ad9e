"""The LoRA adapters that an operator has registered, and which of them a request gets.

Start at library.py, which holds one model's adapters. budget.py fetches them and sizes the workers' memory for them,
registration.py packs them, and store.py keeps the packed copies that workers read.
Reading and packing an adapter is the job of workers/adapters/.
"""
