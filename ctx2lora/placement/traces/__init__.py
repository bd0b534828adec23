"""Reading and recording which experts tokens choose.

sources.py finds each file's reader in formats/. The readers yield the records of records.py,
tally.py counts and samples those, and trace.py makes the result a `Trace`.
"""
