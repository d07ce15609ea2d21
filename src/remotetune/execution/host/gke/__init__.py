"""What runs in a pod, and the parts of it that the caller shares.

Beside the standard library it imports only what Kinetic's runner needs too: Google's storage
client, and `requests`, which that brings.
"""
