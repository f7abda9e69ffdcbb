"""Measurements of autoguard. They are not part of the installed package."""
