"""Scores the models against rival predictors."""
