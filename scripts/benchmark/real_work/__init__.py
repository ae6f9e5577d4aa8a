"""Conversations as people have them, played over HTTP against llamapy and its peers."""
