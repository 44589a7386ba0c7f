"""What runs inside a recorded program. It is copied into that program's environment, where quantkit may be absent.

So it imports nothing of quantkit, uses numpy only through the arrays that it is given, and runs on Python 3.8.
"""
