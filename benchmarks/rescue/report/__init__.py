"""Turns results into tables and a plot."""
