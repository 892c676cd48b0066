"""Nested state: dicts, lists, tuples, dataclasses and enums, with arrays and values as leaves."""
