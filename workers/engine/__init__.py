"""Continuous batching: runs many requests on one model, a step at a time. It has no loop and no I/O.

Start at `Engine.step` in engine.py. scheduler.py chooses each step's tokens, and preempts when KV pages run out.
steps.py has a step in flight, and step_sampler.py has it sampled, by the device or the host. request_state.py takes
each sampled token, and decides when a request ends.

- A grammar's masks are made on other threads, through background_constraint.py. A request whose mask is not ready in
  time skips steps until it is: see late_masks.py.
- speculation.py gets a decode step its drafts, from workers/drafts/. `Engine._verify_drafts` checks them.
- An encoder has an engine of its own, with no pages and no sampling: see encoder_engine.py.
- A stop string is matched in workers/text/stops.py. `RequestState._emit_held` feeds it through the detokenizer.
- A KV page is evicted in workers/kv_cache/page_pool.py, when the scheduler allocates a page and none is free.
"""
