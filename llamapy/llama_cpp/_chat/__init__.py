"""Chat handlers, which turn messages into a reply, and the formats that they use."""
