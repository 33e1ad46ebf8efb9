"""Plots, sample grids, model cards and pushing to the Hub."""
