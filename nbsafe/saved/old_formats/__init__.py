"""Opens what nbsafe 0.1 and 0.2 wrote, in formats 1 and 2, and does nothing else.

Such a file holds a snapshot: its definitions' source, and the values that they read.

    former_packages/   the packages that those files import, such as `nbsafe.wire`
    names              where each function that they call lives today
    snapshots          turns their records into today's, and opens those
    stored_values      below protocol 4 a file held only a name, and its snapshot is in the store
"""
