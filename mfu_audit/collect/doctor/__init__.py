"""Measures each rank's device and links before a run. run/doctor.py judges the readings."""
