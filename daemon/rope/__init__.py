"""`treadle rope`: which RoPE settings extend a model's context, by formula or by measurement.

Start at `report.py`. `calculator.py` applies the formulas, and needs only a model's header. `tuning.py` loads the model
and measures perplexity under each setting, and `plots.py` draws what it found.
"""
