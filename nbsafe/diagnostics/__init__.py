"""What nbsafe tells the user. Any layer may show a diagnostic, in the kernel or in another process.

`model.py` has the one type and `catalogue.py` its codes. `forms.py` writes one as HTML and JSON, and `output.py` shows
it. The guard words its own; those of the layers below it are in `notices.py`.
"""
