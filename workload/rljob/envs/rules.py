"""The edition of the rules for reading data and scoring replies.

A run records the edition that it started with, and keeps the tasks that it had under that edition. Parameters named
`rules` hold an edition. Edition 1 trained on more files, dropped columns such as `system`, and refused fewer rows.
"""

CURRENT_RULES = 2
