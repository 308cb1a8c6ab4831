"""The agent, which runs on the nodes: under Python 3.8 or later, with the standard library alone.

This folder is sent whole, and imported there under another name, so its imports are relative. The client imports it
too, for the functions that it calls and the messages that they take.
"""
