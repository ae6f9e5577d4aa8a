"""Compares llamapy with its peers and with a bare decode loop. Run it with scripts/bench."""
