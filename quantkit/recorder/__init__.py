"""This package runs inside a recorded program, and is copied into its environment, where quantkit may be absent.

So it imports nothing of quantkit, uses numpy only through the arrays that it is given, and runs on Python 3.8.
"""
