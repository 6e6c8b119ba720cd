"""Readers of job history. `exports.Export` opens any of the formats."""
