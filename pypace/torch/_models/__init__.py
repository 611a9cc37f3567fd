"""Whole models on tables."""
