"""The plan: for each parameter path, its group, rule and hyperparameters. No maths."""
