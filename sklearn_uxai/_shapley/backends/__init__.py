"""Backends compute coalition values, from an extracted model or from black-box predictions."""
