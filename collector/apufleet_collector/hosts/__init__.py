"""The hosts: who they are, their connections, cordons, events and changes of stack."""
