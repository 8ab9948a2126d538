"""FGSM, PGD and Carlini-Wagner."""
