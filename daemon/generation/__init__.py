"""The one path from a parsed request to the router and back, which every dialect shares. It has no HTTP in it.

Start at `EngineClient` in engine_client.py. It takes a `GenerationRequest` (request.py), has builder.py make an
`EngineRequest` for each answer, and submits those as a `RequestGroup` (request_group.py), which gives their events.

saved_slots.py has llama-server's save, restore and erase of a slot.
"""
