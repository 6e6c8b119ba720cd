"""The live features, training and policy, run over history."""
