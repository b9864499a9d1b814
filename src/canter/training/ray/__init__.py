"""Ray: the connection, actors that step envs, and tasks that train."""
