"""The lowest layer, used in the kernel and in workers: changing other libraries, and surviving in their process.

`patches` replaces attributes and puts them back. `faults` keeps an error in nbsafe from the user's call. `state` holds
what a process remembers, and renews it after a fork. The other files each make up for a gap in the standard library.
"""
