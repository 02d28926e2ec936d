# The rows of the two arrays of booleans, which have a column for each agent. _layout.py gives their spaces.


cdef enum Roster:
    PRESENT
    ACTING
    OBSERVED  # the environment gave it an observation, which one that is present can lack
    LAST_FLAGS  # two rows: each agent's last termination and truncation in this episode
    ROSTER_ROWS = 5

cdef enum Flags:
    TERMINATED
    TRUNCATED
    SHOWN_FLAGS  # two rows: those that AgentsAsEnvs shows
    ACTED = 4
    FLAG_ROWS
