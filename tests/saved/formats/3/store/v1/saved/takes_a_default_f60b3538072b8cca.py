# nbsafe store format 1, sha256 f60b3538072b8cca0607b7ca1333fe1f422e92ae5d0537473b96518c19869579
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

ROW = [1, 2]


def takes_a_default(limit=5, limits={'row': [1, 2], 'most': 5}): return limit, limits["row"] is ROW


takes_a_default.__defaults__ = (*takes_a_default.__defaults__[:1], {'row': [1, 2], 'most': 6}, *takes_a_default.__defaults__[2:])
