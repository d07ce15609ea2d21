"""RPC and file transfer."""
