"""Lets a program that was written for CUDA run on Keel. Nothing here takes effect until it is asked for."""
