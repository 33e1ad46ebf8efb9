"""The functions that users call on a pipeline. Each reads the data, picks a chain and runs one algorithm."""
