"""Files: the project's own JSON, pyncd's JSON and `.cyb` descriptions. Reading runs no code."""
