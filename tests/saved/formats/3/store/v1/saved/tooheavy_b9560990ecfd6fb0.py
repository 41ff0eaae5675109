# nbsafe store format 1, sha256 b9560990ecfd6fb0c4cd14c4ceeedefa7bc83ed36de1401ca47e49bc6319aaae
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

class TooHeavy(ValueError):
    def __init__(self, amount, limit):
        super().__init__(f"{amount} > {limit}")
