"""The IPython side: the marker, magics, settings, and recording what each cell defines."""
