"""The live state. A store holds a log of the posted rows as they were sent, which any model can read.

Each worker follows that log, and keeps its own model's histories and rates of it.
"""
