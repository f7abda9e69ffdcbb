"""Joins the stages of a step: measure, predict, decide, act, record."""
