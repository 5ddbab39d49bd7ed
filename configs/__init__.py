"""Recipes: configs that run by name."""
