"""A team of agents: their networks, the channel between them, and their one step."""
