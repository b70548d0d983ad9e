"""One worker as a pipeline of processes, each with a run of the model's layers and their KV cache.

The first stage also has the model's head, and the engine. Every stage carries out each operation of the engine on its
own layers, and passes it on, until it is back at the first, for the head. So every layer sees the same order.

Start with operations.py, and then model.py and pipeline_model.py. worker.py is a stage's thread, and links.py what
joins it to the others. Nothing here knows how a message travels: daemon/cluster/pipeline/ plans the stages, starts them
and links them.
"""
