"""The update rules: the maths for one array, one file for each family."""
