from nbsafe.notebook.history import History


def Timeline(history: History) -> History:
    return history
