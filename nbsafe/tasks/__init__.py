"""What surrounds a portable task. Each part is a `Surrounding` (see snapshot/task.py), with both its sides together.

    messages.py    lets the task have the kernel call a function; `mailbox.py` receives, for `calling_cell.py`
    settings/      gives the worker the kernel's warning filters, environment and library options
    output/        brings prints, log records, warnings and displays back to the calling cell
    failures.py    names the item that failed or crashed, and keeps it for `%portable debug`
    progress.py    shows a long map's progress, keeps its finished results, and stops it

`surroundings.py` puts the list together for a call.
"""
