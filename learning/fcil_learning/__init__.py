"""The arithmetic by which heads are learned. It uses numpy alone: no socket, file or clock."""
