"""The doctor: facts about a host and a runtime, and the rules that judge them."""
