"""What trainer and workers share: messages, staleness policy and all access to Redis."""
