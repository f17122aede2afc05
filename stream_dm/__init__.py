"""Continuous SQL over Kafka with windows, synopses and online miners."""
