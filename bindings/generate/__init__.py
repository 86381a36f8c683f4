"""Writes each binding's raw layer, and the API reference, from include/libengine.h."""
