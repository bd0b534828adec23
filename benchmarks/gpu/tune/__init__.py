"""`ctx2lora tune`: choosing among the kernels' candidates, on the card in hand.

`models` reduces a model to a *sketch* of its layers, and `workloads` lists what to run on it. A
workload shows which keys of the tuning module it asks for, so a new candidate needs no code here.
`search` decides what to try, `judge` times and checks it in a `worker`, and `run` keeps the table.
"""
