"""The sharded path: layers whose tables are spread over the ranks of a process group."""
