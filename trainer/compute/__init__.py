"""How a model computes on one rank: its precision, its sharding, its compiled parts and its memory."""
